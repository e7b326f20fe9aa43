name: resnet18
pretrained:
  source: timm/resnet18.tv_in1k
  revision: bbd144b3e5565108aad885f145491d11bc6ce807
  licence: BSD-3-Clause
  size: 224
  crop: 0.875
  interpolation: bilinear
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
train_size: 192
solve_size: 288
view_scale: 0.67
tail: layer2
effort: 1.25
demo_size: 96
cost: 1.7
gain_in_16_bits: 1.8
