# Images without a fixed orientation: microscopy, satellite, surfaces.
hflip: true
vflip: true
turns: true
