_target_: shoal.trainer.tasks.DPO
beta: 0.1
loss_type: sigmoid # or ipo
share_prompt: null # both answers in one row; by default where that is exact and saves work
fuse_head: true
