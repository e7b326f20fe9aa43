"""Near-duplicates: an image that was resized, re-encoded, flipped, rotated, re-exposed or cropped.

`search` finds candidate pairs, `alignment` measures their distances, and `clustering` links them.
"""
