"""The multilabel task."""
