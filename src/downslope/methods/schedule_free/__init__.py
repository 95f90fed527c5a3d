"""The default method for large models that are not linear: networks, embeddings, many groups."""
