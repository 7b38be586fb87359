wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: shoal
  name: null
  offline: false
