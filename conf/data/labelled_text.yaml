# @package _global_
defaults:
  - override /task: text_classification

data:
  _target_: shoal.trainer.data.examples.labelled_text.load_labelled_text
  path: null # a file, folder or glob, a list of them, or hf://datasets/OWNER/NAME
  val_path: null
  tokenizer: bytes # a Hugging Face model brings its own
  seq_len: 512 # longer texts are cut short
  field: text
  pair_field: null # of a second text, as in entailment
  label_field: label
  label_type: null # class, classes or number; by default as the labels look
  encoding: null # of files that are not Unicode
  strict: true # false goes on, with a notice, where text would be lost or misread
  cache_dir: null # ~/.cache/shoal
  batch_size: 16
