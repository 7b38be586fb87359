# @package _global_
# EfficientNet-B0 for one epoch, validated on the test set.
defaults:
  - override /model: efficientnet
  - override /data: fashion_mnist

model:
  dropout: 0.0
  drop_path: 0.0

data:
  batch_size: 64
  val_batch_size: 500

scheduler:
  final_share: 0.0

trainer:
  max_epochs: 1
