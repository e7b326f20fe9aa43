# Natural images, which are upright and may be flipped horizontally.
hflip: true
