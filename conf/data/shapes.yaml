_target_: shoal.trainer.data.shapes.shapes
image_size: 32
samples: 4800
val_samples: 400
