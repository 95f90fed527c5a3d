"""Contours of the loss over two parameters, on a grid and with levels that show a narrow valley."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps

from downslope.plot import style
from downslope.plot.style import Axes

Height = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LEVELS = 12
_SEARCH_POINTS, _SEARCH_ROUNDS = 9, 4  # Each round narrows by 4, to 1/500 of the window in all.
_LARGEST_JUMP = 0.1  # Of the window's height, between neighbouring points on one valley's floor.


@dataclass
class Contours:
    x: np.ndarray
    y: np.ndarray
    loss: np.ndarray

    @classmethod
    def of(cls, height: Height, limits: np.ndarray, resolution: int) -> Contours:
        """Evaluate the loss on a grid.

        An even grid steps across a narrow valley, whose contours then break into beads. So
        where there is one valley, each column's points crowd towards its floor.
        """
        (left, right), (low, high) = limits
        x = np.linspace(left, right, resolution)
        floor = _floor(height, x, low, high)
        if abs(np.diff(floor)).max() < _LARGEST_JUMP * (high - low):
            side = np.linspace(-1, 1, resolution)[:, None]
            share = abs(side) * (0.1 + 0.9 * abs(side))
            y = floor + share * (np.where(side < 0, low, high) - floor)
        else:
            y = np.linspace(low, high, resolution)[:, None]
        x, y = np.broadcast_arrays(x, y)
        return cls(x, y, height(x, y))

    def draw(self, ax: Axes, levels: np.ndarray) -> Any:
        filled = ax.contourf(self.x, self.y, self.loss, **shading(levels))
        filled.set(edgecolor="#a8a8a8", linewidth=0.4, antialiased=True)
        return filled


def _floor(height: Height, x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return for each x the y of least loss."""
    floor, reach = np.full(len(x), (low + high) / 2), (high - low) / 2
    for _ in range(_SEARCH_ROUNDS):
        tried = np.clip(floor + np.linspace(-reach, reach, _SEARCH_POINTS)[:, None], low, high)
        lowest = np.nan_to_num(height(x, tried), nan=np.inf).argmin(0)
        floor, reach = tried[lowest, np.arange(len(x))], 2 * reach / (_SEARCH_POINTS - 1)
    return floor


def levels_for(losses: np.ndarray) -> np.ndarray:
    """Return contour levels whose heights above the lowest point grow by a constant factor."""
    finite = losses[np.isfinite(losses)]
    if not len(finite):
        raise ValueError("The loss is not finite anywhere in this window. Give other ranges.")
    lowest = finite.min()
    rises = finite[finite - lowest > 1e-9 * abs(lowest)] - lowest
    if not len(rises):
        return lowest + np.linspace(0, abs(lowest) or 1, _LEVELS)
    first, last = np.quantile(rises, [0.02, 0.97])
    first = np.clip(first, last * 1e-7, last / _LEVELS)
    return lowest + np.append(0, np.geomspace(first, last, _LEVELS - 1))


def shading(levels: np.ndarray) -> dict[str, Any]:
    """Return the keywords for grey shading, which leaves all the colours to the paths."""
    greys = colormaps["Greys"](np.linspace(0, 1, len(levels)) ** 1.3 * 0.4)
    return {"levels": levels, "colors": greys, "extend": "max"}


def add_scale(ax: Axes, filled: Any, **keywords: Any) -> None:
    ticks = filled.levels[1::2]
    digits = next((n for n in range(3, 17) if len({f"{x:.{n}g}" for x in ticks}) == len(ticks)), 17)
    filled.figure.colorbar(
        filled, ax=ax, label="loss", ticks=ticks, format=f"%.{digits}g", **keywords
    )


def draw_path(
    ax: Axes, points: np.ndarray, position: int, label: str, size: float = 1
) -> list[Any]:
    """Draw a path with a ring at its start and a marker at its end; return line and marker."""
    look = style.line_style(position) | {"marker": "." if len(points) < 60 else ""}
    (line,) = ax.plot(*points.T, lw=1.6 * size, ms=5 * size, label=style.entry(label), **look)
    ax.plot(*points[:1].T, "o", color="black", markerfacecolor="white", ms=6 * size, zorder=3)
    look = {"color": look["color"], "marker": style.marker(position), "mec": "white", "zorder": 4}
    return [line, *ax.plot(*points[-1:].T, ms=8 * size, **look)]
