"""Data parallelism, with whole replicas or with sharded ones."""
