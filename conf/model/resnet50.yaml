name: resnet50
pretrained:
  source: timm/resnet50.a1_in1k
  revision: 767268603ca0cb0bfe326fa87277f19c419566ef
  licence: Apache-2.0
  size: 224
  crop: 0.95
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
view_scale: 0.72
tail: layer3
lr_scale: 3
demo_size: 96
cost: 4.2
gain_in_16_bits: 1.8
