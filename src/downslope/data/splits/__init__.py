"""Data divided among many fits: by the groups of a table, or along an axis of an array."""
