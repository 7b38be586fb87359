_target_: shoal.trainer.tasks.LanguageModel
label_smoothing: null
fuse_head: null
