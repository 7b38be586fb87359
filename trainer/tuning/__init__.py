"""Chooses which weights are trained, and how: freezing, LoRA and the optimizer's groups."""
