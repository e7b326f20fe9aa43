# @package _global_
# python -m finetune +experiment=imagenette_scratch
# ResNet-18 from random weights, with a reduce-on-plateau learning rate and early stopping.
# Not measured: Imagenette could not be downloaded where this project is built.
defaults:
  - override /model: resnet18
  - override /data: imagenette
  - override /recipe: scratch

model: {size: 160}
train: {epochs: 100, batch_size: 64, schedule: plateau, plateau_patience: 3, patience: 10}
