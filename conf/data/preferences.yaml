# @package _global_
defaults:
  - override /task: dpo

data:
  _target_: shoal.trainer.data.examples.preferences.load_preferences
  path: null # a file, folder or glob, a list of them, or hf://datasets/OWNER/NAME
  val_path: null
  tokenizer: bytes # a Hugging Face model brings its own
  template: null # a Jinja file; by default the tokenizer's chat template
  chat: null # true gives plain texts the template too
  seq_len: 1024 # of the prompt with one answer
  encoding: null # of files that are not Unicode
  strict: true # false goes on, with a notice, where text would be lost or misread
  cache_dir: null # ~/.cache/shoal
  batch_size: 8
