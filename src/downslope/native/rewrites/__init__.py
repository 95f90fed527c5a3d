"""Rewrites of a graph that make its machine code faster, and the analyses that say where they may.

They change results by rounding alone. The NumPy engine runs the graph as it was.
"""
