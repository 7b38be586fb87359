_target_: models.Huber
delta: 0.5
