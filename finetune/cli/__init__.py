"""The command line, and the only package that uses Hydra's runtime."""
