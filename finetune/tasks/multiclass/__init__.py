"""The multiclass task."""
