"""Interpretation of a dataset directory. `selection.read_tree` is the entry point."""
