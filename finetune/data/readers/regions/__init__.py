"""The readers of the dense tasks: normal images, masks, polygons and boxes."""
