# @package _global_
defaults:
  - override /data: shapes
  - override /task: classification

model:
  _target_: shoal.models.MobileNetV2
  num_classes: null # from the data
  dropout: 0.2
  drop_path: 0.0
