"""Online Newton for linear models, which learns from one chunk of rows at a time."""
