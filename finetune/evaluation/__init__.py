"""Evaluation of saved runs: metrics on new data, comparison, and decision thresholds."""
