"""Measures the layers and the link, and predicts what each way to split the work would cost."""
