tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${run_dir}
  name: ""
  version: ""
  default_hp_metric: false
