# A linear probe, unless a setting requires fine-tuning, or the model or preset=best gains from it.
name: auto
