"""Heads: the models that are fitted on a backbone's features."""
