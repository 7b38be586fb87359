_target_: shoal.trainer.tasks.Regression
