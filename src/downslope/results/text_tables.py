"""Lays out tables as plain text."""

import re
from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], layout: str, widths: Sequence[int] = ()) -> list[str]:
    """Return a line for each row, with the columns padded to one width.

    In `layout`, "<" stands for a column aligned left and ">" for one aligned right; other
    characters appear as they are. `widths` fixes the columns' widths, for a table that is printed
    in parts. By default each is that of its longest entry.
    """
    sizes = iter(widths or [max(map(len, column)) for column in zip(*rows, strict=True)])
    template = re.sub("[<>]", lambda side: f"{{:{side[0]}{next(sizes, 0) or ''}}}", layout)
    return [template.format(*row).rstrip() for row in rows]
