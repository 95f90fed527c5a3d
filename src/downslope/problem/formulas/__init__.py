"""Models written as formulas: their syntax, their columns and the terms of `linear(...)`."""
