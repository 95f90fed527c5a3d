"""A model, its data, a loss and penalties -> an `Objective` for a method to minimise."""
