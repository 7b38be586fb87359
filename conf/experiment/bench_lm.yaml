# @package _global_
# A benchmark that suits two CPU cores.
defaults:
  - override /data: synthetic_tokens

model:
  layers: 8
  dim: 256
  heads: 4
  ffn: 1024

data:
  vocab_size: 10000
  seq_len: 128
  batch_size: 32
  samples: 640 # one epoch is 20 steps

optimizer:
  lr: 0.001

trainer:
  limit_val_batches: 0
