_target_: shoal.trainer.tasks.TextClassification
label_smoothing: 0.0
share_prompt: null # of a reward model: both answers in one row, by default where that saves work
