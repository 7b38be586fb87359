model:
  _target_: shoal.models.TransformerLM
  vocab_size: 256
  max_len: 8
  layers: 1
  dim: 4
  heads: 1
  ffn: null
  dropout: 0.0
  tie_embeddings: true
  norm: pre
  activation: gelu
  positions: learned
task:
  _target_: shoal.trainer.tasks.LanguageModel
data:
  batch_size: 4
  val_batch_size: null
  num_workers: 0
  shuffle: true
  drop_last: false
  val_fraction: 0.1
  val: null
  _target_: shoal.trainer.data.text.load_text
  path: run/text.txt
  val_path: null
  tokenizer: bytes
  seq_len: 8
  field: text
  encoding: null
  cache_dir: null
strategy:
  name: pipe
  stages: null
  balance: auto
  fixed_shapes: true
  sync_bn: false
  sync_bn_group_size: null
  reduce: allreduce
  servers: per_device
  ranks_per_machine: null
  wire_dtype: null
  timeout_s: 1800.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  fused: true
scheduler:
  _target_: shoal.trainer.schedulers.cosine
  warmup_steps: null
  final_share: 0.1
trainer:
  accelerator: auto
  devices: auto
  num_nodes: 1
  precision: 64-true
  max_steps: 4
  max_epochs: null
  max_time: null
  min_steps: null
  min_epochs: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  limit_train_batches: null
  limit_val_batches: null
  log_every_n_steps: 10
  enable_progress_bar: true
  fast_dev_run: false
  deterministic: null
  benchmark: null
  detect_anomaly: false
  inference_mode: true
callbacks: {}
logger:
  tensorboard:
    _target_: lightning.pytorch.loggers.TensorBoardLogger
    name: ''
    version: ''
    default_hp_metric: false
chunks: 2
checkpoint: never
schedule: auto
seed: 0
run_dir: /tmp/run
save_every_n_steps: 1000
keep_checkpoints: 3
resume: null
init_from: null
trust_checkpoint: false
