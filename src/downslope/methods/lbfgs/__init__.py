"""The default method for linear models with many parameters: preconditioned L-BFGS.

It never forms a Hessian of all the parameters, so time and memory follow the stored entries.
"""
