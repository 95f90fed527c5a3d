"""The default method for few parameters: Levenberg-Marquardt in Moré's trust-region form.

A `descent` runs the `iteration` on a `batch` of starts, in machine code or in Python. Each step
solves a `subproblem` on a `quadratic` model, which one of the `evaluators` fills from the `sums`
over rows. `trust_region_driver` makes a fit of such descents. docs/solver.md has the mathematics.
"""
