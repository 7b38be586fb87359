_target_: shoal.trainer.data.synthetic.synthetic_images
num_classes: 1000
image_size: 224
samples: 100000
val_samples: 64
