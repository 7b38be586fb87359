_target_: shoal.trainer.data.shapes.scenes
image_size: 48
samples: 4800
val_samples: 200
