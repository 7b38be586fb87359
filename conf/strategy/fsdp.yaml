name: fsdp
shard: all
