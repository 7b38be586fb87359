_target_: shoal.trainer.schedulers.constant
warmup_steps: 0
