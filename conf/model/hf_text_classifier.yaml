# @package _global_
defaults:
  - override /task: text_classification
  - override /data: labelled_text

model:
  _target_: shoal.models.AutoTextClassifier
  name: null # on the Hugging Face hub, or a folder; the data takes its tokenizer
  dropout: null # the model's own
  pretrained: true
  revision: null # a branch, tag or commit on the hub
  attention: null # transformers' choice; or sdpa, eager, flex_attention, flash_attention_2
