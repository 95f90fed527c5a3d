"""Names in messages."""

import difflib
from collections.abc import Collection, Iterable

from downslope.data.categories import listing


def lookalike(name: str, candidates: Collection[str]) -> str | None:
    """A candidate for which `name` could be a slip of the keyboard."""
    folded = {candidate.casefold(): candidate for candidate in candidates}
    typed = name.casefold()
    swapped = [each for each in folded if len(typed) > 3 and sorted(each) == sorted(typed)]
    close = difflib.get_close_matches(typed, folded, 1, 0.8) or swapped
    return folded[close[0]] if close else None


def unknown(name: object, where: str, kind: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    similar = lookalike(str(name), known)
    hint = f"Did you mean {similar!r}?" if similar else f"The choices are {listing(known)}."
    return ValueError(f"{where} names {name!r}, which is not {kind}. {hint}")
