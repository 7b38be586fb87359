_target_: shoal.models.TransformerLM
vocab_size: null # from the data
max_len: null # from the data
layers: 4
dim: 128
heads: 4
ffn: null # 4 x dim
dropout: 0.0
tie_embeddings: false
norm: pre # or post
activation: gelu # or relu
positions: learned # or sinusoidal
