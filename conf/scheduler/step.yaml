_target_: torch.optim.lr_scheduler.StepLR
interval: epoch # or step
step_size: 10
gamma: 0.1
