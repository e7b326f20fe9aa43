name: convnext
pretrained:
  source: timm/convnext_tiny.fb_in22k_ft_in1k
  revision: bc48a87f119bae1b06418f5340bfa97ef75d4609
  licence: Apache-2.0
  size: 224
  crop: 0.875
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
train_size: 160
view_scale: 0.72
tail: stages.2.blocks.3
lr_scale: 0.5
demo_size: 96
cost: 5.3
gain_in_16_bits: 1.75
