model:
  _target_: shoal.models.HFCausalLM
  name: base
  dropout: 0.0
  pretrained: true
  vocab_size: 5
  max_len: 4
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
  tokenizer: base
  seq_len: 4
  field: text
  encoding: null
  cache_dir: null
strategy:
  name: pipe
  stages: null
  balance:
  - 2
  - 1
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
  lr: 5.0e-05
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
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
callbacks: {}
logger: {}
chunks: 2
checkpoint: never
schedule: 1f1b
memory_limit: null
plan:
  link: null
  latency_s: null
  seconds: null
  top: 10
  file: null
matmul_precision: highest
timeline: false
timeline_steps: 3
objective: null
seed: 0
run_dir: /tmp/gen/run
save_every_n_steps: 1000
keep_checkpoints: 3
resume: null
init_from: null
trust_checkpoint: false
