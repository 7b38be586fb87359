_target_: shoal.trainer.tasks.TextClassification
label_smoothing: 0.0
