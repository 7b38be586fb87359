name: ddp_syncbn
sync_bn: true
