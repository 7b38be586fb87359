"""Shoal trains one model under any parallelism strategy, and shows what each choice costs."""

__version__ = "0.1.0"
