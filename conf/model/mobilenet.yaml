name: mobilenet
pretrained:
  source: timm/mobilenetv3_large_100.ra_in1k
  revision: 96f46a1c52932f27492dff66c72378eb99b443a7
  licence: Apache-2.0
  size: 224
  crop: 0.875
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
view_scale: 0.86
tail: blocks.3
demo_size: 96
cost: 0.52
