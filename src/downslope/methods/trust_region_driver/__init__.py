"""Takes one fit through the trust-region method, from its start to its verdict and errors.

`solve` starts a `continuation`, each stage of which is one descent. If that falls short, the
`recovery` table says what to try next, and the `diagnosis` says what is wrong.
"""
