"""Decoding files and arrays to upright 8-bit RGB at the model's input scale."""
