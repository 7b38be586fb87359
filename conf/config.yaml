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

chunks: null # 1 on one device; in a pipeline, 4 for each of its ranks; or auto
checkpoint: never
schedule: auto
memory_limit: null # of each rank's tensors, such as 2GiB, for the planner to keep to
matmul_precision: highest # high lets a GPU multiply float32 in TF32
timeline: false
timeline_steps: 3
objective: null # the key of summary.json that a job returns to a sweeper; by default the loss
seed: 0
# Under SLURM or resume=auto, the command sets a name that a restart finds again.
run_dir: runs/${oc.env:SHOAL_RUN_NAME,${now:%Y-%m-%d_%H-%M-%S}}
save_every_n_steps: 1000 # and at the end, at a stop, and at the best validation so far
keep_checkpoints: 3 # the newest so many, and the best; 0 saves none
resume: null # auto, to continue what is in run_dir; or an earlier run's folder
init_from: null # a safetensors file or a run, whose weights a new run starts from
trust_checkpoint: false # lets a saved config call any code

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

# For shoal plan.
plan:
  link: null # such as 10Gbit/s; by default it is measured
  latency_s: null
  seconds: null # to spend on timing the layers
  top: 10
  file: null # for every prediction, as JSON

hydra:
  output_subdir: null
  callbacks:
    shoal:
      _target_: shoal.trainer.sweeps.jobs.NoteFolder
  job:
    name: train
    chdir: false
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
