"""The disk cache of decoded images, features, unpacked archives and converted models."""
