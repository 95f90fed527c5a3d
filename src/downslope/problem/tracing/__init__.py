"""A model's prediction as a node of the graph, whether it can be traced or not."""
