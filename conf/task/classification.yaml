_target_: shoal.trainer.tasks.Classification
label_smoothing: 0.0
