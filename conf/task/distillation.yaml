_target_: shoal.trainer.tasks.Distillation
teacher: null # on the Hugging Face hub, a folder or a run
temperature: 1.0
label_weight: 0.0 # the share of the loss that is the cross-entropy with the data's own tokens
