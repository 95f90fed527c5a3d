"""k-means: the model, and the method that minimises it."""
