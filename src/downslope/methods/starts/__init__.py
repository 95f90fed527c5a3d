"""The search for starting values: one multistart, for one fit or for many at once.

`multistart` is the entry point. It reads the parameters' `roles` from the graph, or by `probing`,
draws `guesses`, and narrows them down by successive `halving`.
"""
