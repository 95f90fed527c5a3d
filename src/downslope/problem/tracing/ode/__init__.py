"""Models that solve ordinary differential equations with SciPy's `odeint` or `solve_ivp`.

`calls` stands in for those two while a model is traced, and traces only the right-hand side.
`solution` is the node that results, and `systems` adds the forward sensitivities. `integration`
solves them with the method in `runge_kutta`, or with that in `radau` if they prove stiff.
"""

from downslope.problem.tracing.ode import calls as _calls  # noqa: F401  (registers the replacements)
