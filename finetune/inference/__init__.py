"""Inference with a saved run: predictions, embeddings and saliency maps."""
