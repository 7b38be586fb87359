defaults:
  - shoal_defaults # chunks, seed, data.batch_size and the rest, from trainer/config/schema.py
  - _self_
  # In this order, the data's file can choose the task, and the model's file both.
  - task: language_model
  - data: text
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

hydra:
  output_subdir: null
  callbacks:
    shoal:
      _target_: shoal.trainer.sweeps.jobs.NoteFolder
  job:
    name: train
    chdir: false
  run:
    dir: ${shoal.path:${run_dir}}
  sweep:
    dir: ${shoal.path:${run_dir}}
    subdir: ${hydra.job.num}
