"""The command `downslope`.

Its modules import the rest of the library lazily, so that `--help` answers at once.
"""

from downslope.cli.app import main

__all__ = ["main"]
