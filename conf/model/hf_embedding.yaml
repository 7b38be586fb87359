# @package _global_
defaults:
  - override /task: embedding
  - override /data: text_pairs

model:
  _target_: shoal.models.AutoEmbedding
  name: null # on the Hugging Face hub, or a folder; the data takes its tokenizer
  pooling: null # mean, cls, max or lasttoken; by default as the model's files say, or mean
  dropout: null # the model's own
  pretrained: true
  revision: null # a branch, tag or commit on the hub
  attention: null # transformers' choice; or sdpa, eager, flex_attention, flash_attention_2

data:
  batch_size: 32 # the more, the more negatives
