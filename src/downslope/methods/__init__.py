"""Objective -> Solution: the default method, update rules, sampling and stop rules."""
