_target_: shoal.trainer.tasks.Classification
label_smoothing: 0.0
mixup: null # its alpha, such as 0.2; in training only
