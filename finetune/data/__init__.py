"""From sources of labeled images to batches of pixels."""
