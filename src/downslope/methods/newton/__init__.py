"""The default method for few parameters: trust-region Gauss-Newton on growing random batches.

`solve` is the whole policy. It climbs the `ladder` of batches, on each of which `trust_region`
takes `steps` on a `quadratic` model, built by `surface` from the sums in `curvature`.
"""
