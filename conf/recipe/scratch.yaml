# Training from random weights, with BatchNorm updating its statistics.
name: scratch
pretrained: false
stages:
  - {name: scratch, epochs: 40, lr: 1.0e-3, head_lr_scale: 1, weight_decay: 0.05, batchnorm: train}
