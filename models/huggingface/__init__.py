"""Models of transformers: their classes, their files, and exporting them."""
