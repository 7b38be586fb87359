# @package _global_
# The size of PyTorch's pipeline benchmark (pull request 49577): 292,833,040 parameters.
defaults:
  - override /data: synthetic_tokens
  - override /strategy: pipe
  - override /optimizer: adam
  - override /scheduler: constant

chunks: 4

model:
  layers: 10
  dim: 2048
  heads: 32
  ffn: 2048
  norm: post
  activation: relu
  positions: sinusoidal

data:
  vocab_size: 10000
  seq_len: 1024
  batch_size: 8

optimizer:
  lr: 0.01

trainer:
  gradient_clip_val: 0.05
  gradient_clip_algorithm: value
  limit_val_batches: 0
  log_every_n_steps: 1
