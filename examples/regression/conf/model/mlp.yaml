# @package _global_
# From the folder above conf/:  shoal train model=mlp strategy=pipe chunks=4
defaults:
  - override /data: waves
  - override /task: huber

model:
  _target_: models.mlp
  width: 64
  depth: 3
