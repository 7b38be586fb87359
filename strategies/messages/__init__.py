"""Python objects between ranks, without pickle."""
