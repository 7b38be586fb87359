_target_: shoal.trainer.data.chat.source.load_chat
path: null # a file, folder or glob of conversations, or a list of them
weights: null # for a list of paths, each one's share of the samples
val_path: null
tokenizer: bytes # a Hugging Face model brings its own
template: null # a Jinja file; by default the tokenizer's chat template
seq_len: 1024 # longer conversations are cut short
pack: false # several conversations in each row of seq_len tokens
encoding: null # of files that are not Unicode
strict: true # false goes on, with a notice, where text would be lost or misread
cache_dir: null # ~/.cache/shoal
batch_size: 8
