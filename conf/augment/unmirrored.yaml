# Images that must not be flipped: text, digits, signs, left and right.
hflip: false
min_area: 0.7
