early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: ${monitor}
  mode: ${shoal.monitor_mode:${.monitor},${monitor_mode}}
  patience: 3
  min_delta: 0.0
  check_on_train_epoch_end: false # but after each validation
