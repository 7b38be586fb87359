_target_: shoal.trainer.data.text.load_text
path: null # a file, folder or glob, or a list of them; by default Python's own help topics
weights: null # for a list of paths, each one's share of the samples
val_path: null
tokenizer: bytes # or a Hugging Face name, a folder, or a tokenizer.json
seq_len: 128
field: text # of JSON Lines records
encoding: null # UTF-8, UTF-16 and UTF-32 are recognised
strict: true # false goes on, with a notice, where text would be lost or misread
cache_dir: null # ~/.cache/shoal
