tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: ""
  version: ""
  default_hp_metric: false
