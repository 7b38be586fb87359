model:
  _target_: stored_code.convnet
  num_classes: 8
task:
  _target_: shoal.trainer.tasks.Classification
  label_smoothing: 0.0
data:
  batch_size: 6
  val_batch_size: null
  num_workers: 0
  shuffle: true
  drop_last: false
  val_fraction: 0.1
  val: null
  _target_: shoal.trainer.data.shapes.shapes
  image_size: 8
  samples: 18
  val_samples: 5
  seed: 0
strategy:
  name: ddp_syncbn
  stages: null
  balance: auto
  fixed_shapes: true
  sync_bn: true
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
  eps: 0.01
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
  val_check_interval: 1
  check_val_every_n_epoch: null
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
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: val_loss
    patience: 3
    min_delta: 0.0
    check_on_train_epoch_end: false
  count:
    _target_: stored_code.CountBatches
logger: {}
chunks: 1
checkpoint: never
schedule: auto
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
