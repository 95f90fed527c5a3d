"""The command `downslope`.

Its modules import the rest of the library only inside functions, so that `--help` answers at once.
"""

from downslope.cli.app import main

__all__ = ["main"]
