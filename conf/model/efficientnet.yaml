name: efficientnet
pretrained:
  source: timm/efficientnet_b0.ra_in1k
  revision: 1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a
  licence: Apache-2.0
  size: 224
  crop: 0.875
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
view_scale: 0.86
tail: blocks.4
demo_size: 96
cost: 1.3
