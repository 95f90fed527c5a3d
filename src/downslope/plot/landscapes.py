"""The loss over two or three parameters, with the paths that fits took across it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation

from downslope.data.messages import require_whole_number
from downslope.plot import style
from downslope.plot.contours import Contours, add_scale, draw_path, levels_for, shading
from downslope.plot.loss_grid import LossGrid
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, ProblemLike, Values, history_of, named_results
from downslope.plot.windows import Over, Window
from downslope.problem.objective import Objective
from downslope.results.result import Result

_RESOLUTION, _COSTLY_RESOLUTION = 100, 30


class Scene:
    """What every view of a landscape starts from. The keywords are those of `landscape`."""

    def __init__(
        self,
        objective: Objective,
        shown: Sequence[tuple[str, Result]],
        count: int,
        /,
        *,
        over: Over = None,
        at: Values | None = None,
        truth: Values | None = None,
        resolution: int | None = None,
        rows: int | None = None,
        **ranges: Any,
    ) -> None:
        for name, value, least in (("resolution", resolution, 2), ("rows", rows, 1)):
            if value is not None:
                require_whole_number(name, value, least)
        self.shown = shown
        results = [result for _, result in shown]
        self.window = window = Window.of(objective, results, count, over, ranges, at, truth)
        self.loss_grid = LossGrid(objective, window.centre, window.entries, rows)
        usual = _COSTLY_RESOLUTION if self.loss_grid.is_costly else _RESOLUTION
        self.resolution = resolution or usual

    @classmethod
    def of(
        cls, problem: Any, fits: Sequence[FitLike], labels: Labels, count: int, keywords: Values
    ) -> Scene:
        """Make the scene for a problem, or for a fit that still holds its problem."""
        if not hasattr(problem, "objective"):
            raise TypeError(f"This picture takes a problem first, not {type(problem).__name__}.")
        if problem.objective is None:
            raise ValueError("A saved or pickled fit holds no rows. Give its problem before it.")
        fits = [problem, *fits] if hasattr(problem, "result") else fits
        return cls(problem.objective, named_results(fits, labels), count, **keywords)

    def contours(self) -> Contours:
        return Contours.of(self.loss_grid, self.window.limits, self.resolution)

    def draw_paths(self, ax: Axes) -> list[list[Any]]:
        drawn = [
            draw_path(ax, self.window.path(result), position, name)
            for position, (name, result) in enumerate(self.shown)
        ]
        if self.window.truth is not None:
            ax.plot(*self.window.truth[:, None], label="truth", zorder=5, **style.TRUTH)
        return drawn

    def draw_plane(self, ax: Axes) -> tuple[Axes, list[list[Any]]]:
        contours = self.contours()
        levels = levels_for(contours.loss)
        ax = style.axes_or_new(ax)
        add_scale(ax, contours.draw(ax, levels))
        drawn = self.draw_paths(ax)
        return self.finish(ax), drawn

    def finish(self, ax: Axes) -> Axes:
        window = self.window
        ax.set(xlim=window.limits[0], ylim=window.limits[1])
        ax.locator_params(nbins=6)
        return style.finish(ax, window.names[0], window.names[1], self.loss_grid.note, window.note)


def landscape(
    problem: ProblemLike, /, *fits: FitLike, ax: Axes = None, labels: Labels = None, **keywords: Any
) -> Axes:
    """Draw contours of the loss over two parameters, with each fit's path.

    Name the parameters with their ranges, as in `a=(-10, 10), c=None`. What is left out is chosen:
    the first parameters, and a window that holds the paths.

    Args:
        over: The same as a dict, or a list of names, for names such as "w[0]".
        at: Values for the other parameters. By default they are those of the best fit.
        truth: Known parameters, marked with a star.
        resolution: Points along each side: 100, or 30 if the model is slow.
        rows: How many rows to compute the loss on. By default, large data is sampled.
    """
    return Scene.of(problem, fits, labels, 2, keywords).draw_plane(ax)[0]


def volume(
    problem: ProblemLike, /, *fits: FitLike, ax: Axes = None, labels: Labels = None, **keywords: Any
) -> Axes:
    """Draw paths among three parameters. The keywords are those of `landscape`.

    Each wall shows the slice through the fit that is parallel to it, and the paths' shadows.
    """
    if ax is not None and ax.name != "3d":
        raise TypeError('This picture needs axes made with projection="3d".')
    scene = Scene.of(problem, fits, labels, 3, keywords)
    window, slices = scene.window, []
    middle = window.centre[window.entries]
    for normal in range(3):

        def height(u: np.ndarray, v: np.ndarray, normal: int = normal) -> np.ndarray:
            return scene.loss_grid(*_inserted([u, v], normal, middle[normal]))

        slices.append(Contours.of(height, np.delete(window.limits, normal, 0), scene.resolution))
    levels = levels_for(np.array([each.loss for each in slices]))

    if ax is None:
        ax = style.new_axes(figsize=(6.8, 5.4), subplot_kw={"projection": "3d"})
    ax.computed_zorder = False  # The walls are behind the paths.
    walls = window.limits[[0, 1, 2], [0, 1, 0]]  # Those that face the default viewpoint.
    for normal, (each, wall) in enumerate(zip(slices, walls, strict=True)):
        arrays = _inserted([each.x, each.y], normal, each.loss)
        filled = ax.contourf(*arrays, zdir="xyz"[normal], offset=wall, zorder=0, **shading(levels))
        for position, (_, result) in enumerate(scene.shown):
            shadow = np.where(np.arange(3) == normal, wall, window.path(result))
            ax.plot(*shadow.T, color=style.colour(position), lw=0.8, alpha=0.45)
    add_scale(ax, filled, shrink=0.7, pad=0.1)
    scene.draw_paths(ax)
    ax.set_zlim(window.limits[2])
    ax.set_zlabel(style.printable(window.names[2]), **style.PLAIN)
    return scene.finish(ax)


def _inserted(items: list[Any], position: int, item: object) -> list[Any]:
    return [*items[:position], item, *items[position:]]


def animation(
    problem: ProblemLike,
    /,
    *fits: FitLike,
    ax: Axes = None,
    labels: Labels = None,
    frames: int = 60,
    **keywords: Any,
) -> FuncAnimation:
    """Animate `landscape`. Use the result's `save("descent.gif")` or `to_jshtml()`.

    The fits keep step with one another. Time speeds up, since a descent moves most at first.
    """
    scene = Scene.of(problem, fits, labels, 2, keywords)
    if not scene.shown:
        raise TypeError("An animation needs at least one fit.")
    require_whole_number("frames", frames, 2)
    steps = [history_of(result).step for _, result in scene.shown]
    routes = [scene.window.path(result) for _, result in scene.shown]
    ax, drawn = scene.draw_plane(ax)
    clock = ax.set_title("", loc="right", fontsize="medium")
    ax.figure.draw_without_rendering()  # Settles the legend's place, which would else jump about.
    legend = ax.get_legend()
    legend.set_loc(tuple(legend.get_window_extent().transformed(ax.transAxes.inverted()).p0))
    last = max(each[-1] for each in steps)

    def show(step: int) -> list[Any]:
        for (line, head), route, recorded in zip(drawn, routes, steps, strict=True):
            count = len(route) if step >= recorded[-1] else max(np.sum(recorded <= step), 1)
            line.set_data(*route[:count].T)
            head.set_data(*route[:count][-1:].T)
        clock.set_text(f"step {step:,}")
        return [clock]

    moments = np.unique(np.geomspace(1, last + 1, frames).round().astype(int) - 1)
    return FuncAnimation(ax.figure, show, moments.tolist(), interval=100)
