# @package _global_
defaults:
  - override /data: shapes
  - override /task: classification

model:
  _target_: shoal.models.EfficientNet
  num_classes: null # from the data
  variant: b0 # to b7
  dropout: null # the variant's own, from 0.2 to 0.5
  drop_path: 0.2
