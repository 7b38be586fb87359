_target_: shoal.trainer.tasks.Segmentation
