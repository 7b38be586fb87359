# @package _global_
defaults:
  - override /task: seq2seq

data:
  _target_: shoal.trainer.data.examples.text_pairs.load_text_pairs
  path: null # a file, folder or glob, a list of them, or hf://datasets/OWNER/NAME
  val_path: null
  tokenizer: bytes # a Hugging Face model brings its own
  seq_len: 512 # of each text
  source_field: source
  target_field: target
  negative_field: null # for embeddings, negative
  prefix: "" # before each source, such as "summarize: "
  encoding: null # of files that are not Unicode
  strict: true # false goes on, with a notice, where text would be lost or misread
  cache_dir: null # ~/.cache/shoal
  batch_size: 16
