defaults:
  - _self_
  # Before the model, so that a model's file can choose the data and task that suit it.
  - data: text
  - task: language_model
  - model: transformer
  - strategy: single
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - callbacks: none
  - logger: tensorboard
  - experiment: null
  - override hydra/help: shoal
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

chunks: null # 1 on one device; in a pipeline, 4 for each of its ranks
checkpoint: never
schedule: auto
seed: 0
run_dir: runs/${now:%Y-%m-%d_%H-%M-%S}

# Every strategy has all of these keys, so that one sweep can mix strategies.
strategy:
  stages: null # ranks in one pipeline; by default as many as the model allows
  balance: auto
  fixed_shapes: true
  sync_bn: false
  sync_bn_group_size: null # all the replicas
  reduce: allreduce # or herring, which has the next three keys
  servers: per_device # or per_machine
  ranks_per_machine: null # found
  wire_dtype: null # or bfloat16
  timeout_s: 1800

# Every data set has these, a user's own too.
data:
  batch_size: 32
  val_batch_size: null # as batch_size
  num_workers: 0
  shuffle: true
  drop_last: false
  val_fraction: 0.1 # held out when there is no separate validation data

hydra:
  output_subdir: null
  job:
    name: train
    chdir: false
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
