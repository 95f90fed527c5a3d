"""HTML from templates. Everything that they are given is escaped."""

from functools import cache
from typing import Any

lazy import jinja2


@cache
def _environment() -> Any:
    loader = jinja2.PackageLoader("downslope.results")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
