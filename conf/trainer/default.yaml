# The arguments of lightning.Trainer, under their own names.
accelerator: auto
devices: auto
num_nodes: 1
precision: 32-true
max_steps: null # 150, if no other limit is set
max_epochs: null
max_time: null
min_steps: null
min_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: norm
val_check_interval: null # a count of batches, or a share of an epoch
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
profiler: null # pytorch, simple or advanced; writes to profile/ in run_dir
