ema:
  _target_: shoal.trainer.worker.callbacks.ema.EMAWeightAveraging
  decay: 0.999
  warmup: true # a lower decay at first, so that the average forgets the untrained weights
