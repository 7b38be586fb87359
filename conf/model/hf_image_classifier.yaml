# @package _global_
defaults:
  - override /data: shapes
  - override /task: classification

model:
  _target_: shoal.models.AutoImageClassifier
  name: null # on the Hugging Face hub, or a folder; data=image_folder takes its preprocessing
  num_classes: null # from the data
  dropout: null # the model's own
  pretrained: true
  revision: null # a branch, tag or commit on the hub
  attention: null # transformers' choice; or sdpa, eager, flex_attention, flash_attention_2
