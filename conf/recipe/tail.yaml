# A linear probe, fine-tuning of the later blocks on cached augmented views, then a new probe.
name: tail
stages:
  - {name: probe, solve: true}
  - {name: tail, freeze: tail, views: 4, epochs: 4, min_steps: 60, lr: 4.0e-4}
  - {name: head, solve: true}
