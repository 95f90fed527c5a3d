"""Compiles graphs to machine code.

`rewrites` makes a graph cheaper, `schedule` groups its nodes into loop nests, `plan` picks each
nest's vector axis and blocking, `nests` writes them as LLVM text, `drivers` wraps them in the loops
over rows and steps, and `kernels` compiles and calls the result.
"""
