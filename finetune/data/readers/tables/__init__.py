"""Interpretation of a table: the role of each column, and the image file of each row."""
