"""Training the dense tasks on cached feature maps."""
