"""A language model's head and its loss as one operation, which never holds all the logits."""
