_target_: models.waves
samples: 4000
batch_size: 64
