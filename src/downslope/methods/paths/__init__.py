"""Solves a linear model of rows in memory for a series of penalties, or for a single one."""
