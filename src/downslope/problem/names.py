"""Names in messages."""

from collections.abc import Collection, Iterable
lazy import difflib

from downslope.data.messages import listing
from downslope.data.tables import Table

_MAX_CHOICES = 24  # Enough for all the keywords of a call.


def lookalike(name: str, candidates: Collection[str]) -> str | None:
    """Return a candidate for which `name` could be a slip of the keyboard."""
    folded = {candidate.casefold(): candidate for candidate in candidates}
    typed = name.casefold()
    swapped = [each for each in folded if len(typed) > 3 and sorted(each) == sorted(typed)]
    close = difflib.get_close_matches(typed, folded, 1, 0.8) or swapped
    return folded[close[0]] if close else None


def abbreviated(name: str, candidates: Collection[str]) -> str | None:
    """Return a candidate that `name` is short for, as `educ` is, or that is short for it."""

    def is_short_for(short: str, long: str) -> bool:
        letters = iter(long)
        keeps_order = short[:1] == long[:1] and all(letter in letters for letter in short)
        return len(short) > 2 and (keeps_order or short in long)

    pairs = {each: sorted([name.casefold(), each.casefold()], key=len) for each in candidates}
    return next((each for each, pair in pairs.items() if is_short_for(*pair)), None)


def unknown(name: object, where: str, kind: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    similar, choices = lookalike(str(name), known), listing(known, _MAX_CHOICES)
    hint = f"Did you mean {similar!r}?" if similar else f"The choices are {choices}."
    return ValueError(f"{where} names {name!r}, which is not {kind}. {hint}")


def no_column(name: str, where: str, table: Table) -> ValueError:
    return ValueError(f"{unknown(name, where, 'a column', table.names)}{table.hint}")
