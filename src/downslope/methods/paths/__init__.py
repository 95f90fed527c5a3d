"""Solves a linear model for a series of penalties, each from the solution before it."""
