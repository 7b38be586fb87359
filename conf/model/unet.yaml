# @package _global_
defaults:
  - override /data: segmentation
  - override /task: segmentation

model:
  _target_: shoal.models.UNet
  num_classes: null # from the data
  width: 16 # channels at the full size
  depth: 3 # halvings, each with a skip connection
  convs: 2 # at each size, down and up
  channels: 3
