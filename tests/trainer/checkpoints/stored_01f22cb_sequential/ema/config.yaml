model:
  _target_: stored_subclass.Scaled
  gain: 1.5
task:
  _target_: shoal.trainer.tasks.LanguageModel
  label_smoothing: null
  fuse_head: null
data:
  batch_size: 4
  val_batch_size: null
  num_workers: 0
  shuffle: true
  drop_last: false
  val_fraction: 0.1
  val: null
  _target_: shoal.trainer.data.text.load_text
  path: text.txt
  val_path: null
  tokenizer: gpt2
  seq_len: 4
  field: text
  encoding: null
  cache_dir: cache
strategy:
  name: pipe
  stages: null
  balance: auto
  blocks: null
  shard: none
  fixed_shapes: true
  sync_bn: false
  sync_bn_group_size: null
  reduce: allreduce
  servers: per_device
  server_nodes: null
  ranks_per_machine: null
  wire_dtype: null
  timeout_s: 1800.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 0.001
  weight_decay: 0.01
  fused: true
scheduler:
  _target_: shoal.trainer.schedulers.constant
  warmup_steps: 0
trainer:
  accelerator: auto
  devices: auto
  num_nodes: 1
  precision: 64-true
  max_steps: 2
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
  profiler: null
callbacks:
  ema:
    _target_: lightning.pytorch.callbacks.EMAWeightAveraging
    decay: 0.5
logger: {}
freeze: embed.positions
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: null
  also_train: null
param_groups:
- match: block1
  lr: 0.03
- match: '*head*'
  lr: 0.02
decay_norms_and_biases: true
monitor: val_loss
monitor_mode: auto
chunks: 2
checkpoint: never
schedule: zero_bubble
compile: false
memory_limit: null
plan:
  link: null
  latency_s: null
  seconds: null
  top: 10
  file: null
verify:
  steps: 3
  tolerance: null
  against: auto
  float64: true
matmul_precision: highest
peak_flops: null
timeline: false
timeline_steps: 3
objective: null
seed: 0
run_dir: /tmp/mk/s/ema
save_every_n_steps: 1000
keep_checkpoints: 3
save_in_background: true
save_retry_s: 60.0
resume: null
init_from: null
in_process: false
trust_checkpoint: false
