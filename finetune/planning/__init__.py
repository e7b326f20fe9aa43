"""Resolves every automatic choice of a run into a Plan, without TensorFlow."""
