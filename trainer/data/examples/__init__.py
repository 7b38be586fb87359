"""Data whose records are a few short texts each: labelled texts, pairs and preferences."""
