_target_: torch.optim.lr_scheduler.ReduceLROnPlateau # stepped after each validation, with `monitor`
factor: 0.1
patience: 10
