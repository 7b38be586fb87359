"""The pipeline's axis: a rank holds only the weights of its own stages."""
