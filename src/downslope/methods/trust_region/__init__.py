"""The default method for few parameters: Levenberg-Marquardt in Moré's trust-region form.

From the top: `solve` starts a `continuation`, and tries again by the `recovery` table. Each stage
is one `descent`, which runs the `iteration` on a `batch` of starts, in machine code or in Python.
Each step solves a `subproblem` on a `quadratic` model, which one of the `evaluators` fills from the
`sums` over rows. docs/architecture.md has the mathematics.
"""
