_target_: shoal.trainer.tasks.LanguageModel
