"""Compiles routines: small numerical methods with loops and branches, written as plain NumPy code.

A routine is a method of an ordinary object. Python can run it as it is, and `Routine` runs the same
source as machine code, so its logic exists once. It is compiled for any `size`, and may use:

- Attributes that are floats, whole numbers, booleans, arrays or further such objects. Arrays are
  shared with Python, and must be changed in place. Numbers are copied when the routine is made.
- Arithmetic on vectors of `size` entries and on `size` × `size` matrices: operators, `@`, the
  functions in `expressions.ELEMENTWISE`, `sum`, `min`, `max`, `any`, `all` and `diagonal`.
- Arrays of any length, structured ones too, if they are only indexed: by a number or by a vector.
- `if`, `while`, `for` over a `range`, `break`, `return`, and calls of other such code.

Anything else raises `NotImplementedError` when it is compiled. Arithmetic is never fused.
"""

from downslope.native.routines.binding import Routine

__all__ = ["Routine"]
