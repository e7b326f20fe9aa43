"""The run directory: its files, their formats, and the saved network."""
