# finetune/config/schema.py defines the settings; docs/configuration.md explains them.
defaults:
  - finetune_schema
  - model: auto
  - data: default
  - augment: photos
  - recipe: auto
  - profile: "off"
  - _self_
  - override hydra/job_logging: none

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_${model.name}
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S}
  # Hydra would rewrite this directory before finetune checks whether it belongs to another run.
  output_subdir: null
  job:
    name: finetune
    chdir: false
