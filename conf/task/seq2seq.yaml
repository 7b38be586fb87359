_target_: shoal.trainer.tasks.SequenceToSequence
