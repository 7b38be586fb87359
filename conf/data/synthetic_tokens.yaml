_target_: shoal.trainer.data.synthetic.synthetic_tokens
vocab_size: 10000
seq_len: 128
samples: 100000
val_samples: 64
