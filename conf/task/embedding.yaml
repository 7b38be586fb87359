_target_: shoal.trainer.tasks.Embedding
temperature: 0.05
