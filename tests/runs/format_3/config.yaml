# The settings of a finetune run.
model:
  name: keras
  pretrained:
    source: ''
    revision: null
    licence: unknown
    size: 224
    crop: 0.875
    interpolation: bicubic
    mean:
    - 0.485
    - 0.456
    - 0.406
    std:
    - 0.229
    - 0.224
    - 0.225
    bgr: false
    fit: crop
  weights: null
  revision: null
  path: tiny.keras
  application: null
  mean: null
  std: null
  size: null
  train_size: null
  solve_size: null
  demo_size: null
  min_size: 8
  view_scale: 1.0
  tail: two
  effort: 1.0
  lr_scale: 1.0
  cost: null
  gain_in_16_bits: null
data:
  path: photos
  name: null
  data_dir: null
  layout: null
  exclude: null
  label_pattern: null
  corrections: null
  images: null
  image_column: null
  label_column: null
  split_column: null
  image_key: null
  label_key: null
  classes: null
  val_fraction: null
  test_fraction: null
  group: null
  fold: null
  folds: 5
  fit: null
  page: null
  channels: null
  window: null
  class_weights: none
augment:
  crop: resized
  min_area: 0.2
  hflip: true
  vflip: false
  turns: false
  brightness: 0.1
  contrast: 0.1
  saturation: 0.0
  mixup: 0.0
  cutmix: 0.0
recipe:
  name: auto
  pretrained: true
  stages: []
train:
  freeze: null
  views: null
  epochs: null
  batch_size: null
  accumulate: null
  optimizer: null
  lr: null
  head_lr_scale: null
  weight_decay: null
  schedule: null
  warmup: null
  plateau_patience: null
  patience: null
  label_smoothing: null
  batchnorm: null
probe:
  l2: null
cache:
  dir: null
  max_gb: null
profile:
  enabled: false
  steps: 12
task: auto
preset: null
time_limit: null
seed: 0
precision: float32
devices: null
run: null
images: null
output: null
export: null
format: null
top_k: 1
layer: null
pool: true
clear: false
unfamiliar: false
against: null
label: null
other_than: null
min_recall: null
min_precision: null
