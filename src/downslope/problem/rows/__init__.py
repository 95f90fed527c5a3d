"""The user's data, target, weights and error bars, read into checked rows."""
