"""Anomaly detection: a score and a heat map, learned from normal images alone."""
