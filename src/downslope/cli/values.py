"""The spelling of options' values: `k=0.5`, `k=0:10`, `huber:1.5` and `model.py:decay`."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
lazy import json

lazy from downslope.problem.calls import users_line
lazy from downslope.problem.names import unknown

_USERS_CODE = re.compile(r"(?P<path>.+\.py):(?P<name>\w+)")
USERS_MODULE = "__downslope_model__"  # Not "__main__", so that a script's own work does not run.


def items(texts: Iterable[str]) -> list[str]:
    """Split at commas, but not inside brackets, as in `w=[1,2]` or `hypot(x, y)=0`."""
    found = []
    for text in texts:
        depth, start = 0, 0
        for position, sign in enumerate(text):
            depth += (sign in "([") - (sign in ")]")
            if sign == "," and depth == 0:
                found.append(text[start:position])
                start = position + 1
        found.append(text[start:])
    return [item.strip() for item in found if item.strip()]


def value(text: str) -> Any:
    """Parse a number, a truth value, an array in brackets or `low:high`. Other text stays."""
    if text.count(":") == 1:
        return tuple(value(side) if side.strip() else None for side in text.split(":"))
    for read in (int, float, json.loads):
        try:
            return read(text.lower())
        except ValueError, RecursionError:
            continue
    return text


def _pairs(
    texts: Iterable[str], option: str, example: str, split: Callable[[str, str], tuple[str, ...]]
) -> dict[str, str]:
    """Return the text after the equals sign of each item, by the name before it."""
    found = {}
    for item in items(texts):
        name, _, text = (part.strip() for part in split(item, "="))
        if not name or not text:
            raise _bad_item(option, example, item)
        if name in found:
            raise ValueError(f"{option} names {name!r} twice.")
        found[name] = text
    return found


def _bad_item(option: str, example: str, item: str) -> ValueError:
    return ValueError(f"{option} takes values such as {example}, not {item!r}.")


def by_name(texts: Iterable[str], option: str, example: str) -> dict[str, Any]:
    """Return the values by name. They must be ranges if, and only if, the example is one."""
    values = {}
    for name, text in _pairs(texts, option, example, str.rpartition).items():
        values[name] = value(text)
        if (":" in example) != isinstance(values[name], tuple):
            raise _bad_item(option, example, f"{name}={text}")
    return values


def formulas(texts: Iterable[str], option: str, example: str) -> dict[str, str]:
    """Return the formulas by name. A formula may hold further equals signs."""
    return _pairs(texts, option, example, str.partition)


def numbers(text: str | None, option: str) -> list[Any] | None:
    if text is None:
        return None
    found = [value(item) for item in items([text])]
    if not found or not all(type(each) in (int, float) for each in found):
        raise ValueError(f"{option} takes numbers with commas between them, not {text!r}.")
    return found


def built(text: str, option: str, makers: Mapping[str, Callable[..., Any]], /, **given: Any) -> Any:
    """Build the object that `name:1.5,key=2` describes, or fetch the one `file.py:name` names."""
    if _USERS_CODE.fullmatch(text):
        own = from_users_file(text, option)
        if isinstance(own, type):
            return own(**given)
        if any(setting is not None for setting in given.values()):
            raise ValueError(
                f"{option} {text} is ready made, so options cannot set {', '.join(given)}."
            )
        return own
    name, _, rest = text.partition(":")
    maker = makers.get(name.strip().lower().replace("-", "_"))
    if maker is None:
        raise unknown(name, option, "one of its choices", makers)
    settings = [item.rpartition("=") for item in items([rest])]
    unnamed = [value(setting) for key, _, setting in settings if not key]
    named = {key: value(setting) for key, _, setting in settings if key}
    try:
        return maker(*unnamed, **named, **given)
    except TypeError:
        taken = inspect.signature(maker).parameters.values()
        names = [x.name for x in taken if x.kind == x.POSITIONAL_OR_KEYWORD and x.name not in given]
        usage = f"Its numbers are {name}:{','.join(names)}." if names else "It takes no numbers."
        raise ValueError(f"Cannot make sense of {option} {text}. {usage}") from None


def from_users_file(text: str, option: str) -> Any:
    """Run the user's Python file, and return what it calls by the name after the colon."""
    match = _USERS_CODE.fullmatch(text)
    if match is None:
        raise ValueError(f"{option} takes a file and a name, as in model.py:decay, not {text!r}.")
    path = Path(match["path"]).expanduser()
    source = path.read_bytes()
    sys.path.insert(0, str(path.resolve().parent))  # As for a script: it may import its neighbours.
    spec = importlib.util.spec_from_file_location(USERS_MODULE, path)
    assert spec is not None
    sys.modules[USERS_MODULE] = module = importlib.util.module_from_spec(spec)
    names = vars(module)
    try:
        # Not by the loader, which would leave a cache of bytecode beside the user's file.
        exec(compile(source, path, "exec"), names)
    except Exception as error:
        place = "" if isinstance(error, SyntaxError) else f" at {users_line(error)}"
        raise ValueError(f"{path} failed{place}: {type(error).__name__}: {error}") from None
    functions = [name for name, found in names.items() if callable(found)]
    if match["name"] not in functions:
        raise unknown(match["name"], option, f"a function in {path}", functions)
    return names[match["name"]]
