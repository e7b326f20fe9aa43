# No augmentation: only the center crop.
crop: centre
hflip: false
brightness: 0
contrast: 0
