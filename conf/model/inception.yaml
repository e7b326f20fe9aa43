name: inception
pretrained:
  source: timm/inception_v3.tv_in1k
  revision: 393d84cc85c467d8fbc0dc81a65c04e87a32572c
  licence: Apache-2.0
  size: 299
  crop: 0.875
  interpolation: bicubic
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
train_size: 235
solve_size: 267
min_size: 75
view_scale: 0.68
tail: Mixed_6b
head_lr_scale: 0.25  # Each step moves the logits by the sum of its 2,048 positive outputs.
demo_size: 107
cost: 3.0
gain_in_16_bits: 1.8
