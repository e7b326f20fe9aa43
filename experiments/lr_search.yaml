# @package _global_
# python -m finetune +experiment=lr_search data.path=photos/
# Optuna searches the learning rate for fine-tuning the last blocks. Needs the optuna extra.
# On iBean's 700 training images, the best of 12 trials was 1.8e-4, with validation accuracy 0.950.
defaults:
  - override /model: resnet18
  - override /recipe: tail
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 12
    params: {train.lr: "tag(log, interval(3e-5, 3e-3))"}
