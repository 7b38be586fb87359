_target_: torch.optim.AdamW
lr: 0.003
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.01
fused: true
