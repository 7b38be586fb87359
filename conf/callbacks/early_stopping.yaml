early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: ${oc.select:monitor,val_loss}
  mode: ${shoal.monitor_mode:${.monitor},${oc.select:monitor_mode,auto}}
  patience: 3
  min_delta: 0.0
  check_on_train_epoch_end: false # but after each validation
