"""Fit any NumPy model or formula by compiled stochastic gradient descent."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in `__init__.pyi`. Each loads on first use, so that neither
# `downslope --help` nor a plain fit waits for libraries that it does not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
