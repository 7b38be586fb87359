_target_: shoal.trainer.schedulers.cosine
warmup_steps: null # a tenth of the run, up to 1,000 steps
final_share: 0.1 # of optimizer.lr, reached at the last step
