name: ddp_herring
reduce: herring
