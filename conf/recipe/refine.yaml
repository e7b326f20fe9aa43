# A shorter `tail`, which recipe=auto selects where fine-tuning is expected to pay.
name: refine
stages:
  - {name: probe, solve: true}
  - {name: tail, freeze: tail, views: 3, epochs: 3, min_steps: 45, lr: 4.0e-4}
  - {name: head, solve: true}
