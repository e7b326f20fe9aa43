name: dinov2
pretrained:
  source: facebook/dinov2-small
  revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
  licence: Apache-2.0
  size: 224
  crop: 0.875
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
train_size: 140
min_size: 28
tail: encoder.layer.9
lr_scale: 0.33
effort: 0.5
demo_size: 84
cost: 7.0
gain_in_16_bits: 1.9
