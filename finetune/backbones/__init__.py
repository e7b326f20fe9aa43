"""Backbone architectures, their pretrained checkpoints, and graph surgery."""
