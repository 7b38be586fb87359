_target_: torch.optim.lr_scheduler.OneCycleLR # up to optimizer.lr, or to each group's own
pct_start: 0.3
