"""The passes over the rows that standard errors need besides the Hessian."""
