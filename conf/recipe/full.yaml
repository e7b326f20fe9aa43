# A linear probe, fine-tuning of every layer on new augmentations in each epoch, then a new probe.
name: full
stages:
  - {name: probe, solve: true}
  - {name: full, epochs: 8, min_steps: 100, lr: 2.0e-4}
  - {name: head, solve: true}
