"""The training flow: feature extraction, the linear probe, fine-tuning and evaluation."""
