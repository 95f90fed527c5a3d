"""The runs of a study side by side: their table, the best setting, and the words for both."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.schedules import LearningRate
from downslope.methods.sgd.short_runs import RunOutcome
from downslope.results.text_tables import aligned

MEASURES = ("steps", "passes", "seconds", "loss")
_SCALINGS = {
    "linear": "Each rate was multiplied by the batch size, as if the loss were summed over the "
    "batch. Larger batches then take longer steps, and need fewer for that reason alone.",
    "sqrt": "Each rate was multiplied by the square root of the batch size.",
}


def short_names(methods: Sequence[str]) -> list[str]:
    """Return for each description of a method its name and the settings that set it apart."""
    names = [re.split(r"[(,:]| on ", method)[0] for method in methods]
    keywords = [re.findall(r"\w+=(?:[^,()[\]]|\(.*?\)|\[.*?\])+", method) for method in methods]
    labels = []
    for name, own in zip(names, keywords, strict=True):
        kin = [other for each, other in zip(names, keywords, strict=True) if each == name]
        apart = [x for x in own if not all(x in other for other in kin)]
        words = [re.sub("learning_|_size|sampling=|'", "", x).replace("=", " ") for x in apart]
        labels.append(", ".join([name, *words]))
    return [
        f"{label} ({labels[: i + 1].count(label)})" if labels.count(label) > 1 else label
        for i, label in enumerate(labels)
    ]


def shown(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.4g}"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return getattr(value, "__name__", str(value))


@dataclass(eq=False)
class Setting:
    name: str
    rate: LearningRate  # As it was given, before any scaling.
    method: Descent


@dataclass
class Comparison:
    settings: list[Setting]
    outcomes: list[RunOutcome]  # Those of the first setting, by seed; then those of the second.
    first_seed: int
    has_goal: bool  # Whether "stopped" means that a run reached a target.
    scaling: str | None

    @property
    def repeats(self) -> int:
        return len(self.outcomes) // len(self.settings)

    @cached_property
    def described(self) -> dict[str, list[Any]]:
        """What each setting was. The method and the sampling are listed only if they vary."""
        columns: dict[str, list[Any]] = {
            "learning_rate": [x.rate for x in self.settings],
            "batch_size": [x.method.batch_size for x in self.settings],
        }
        optional = {
            "method": [x.name for x in self.settings],
            "sampling": [x.method.sampling for x in self.settings],
        }
        return columns | {key: values for key, values in optional.items() if len(set(values)) > 1}

    @cached_property
    def table(self) -> dict[str, np.ndarray]:
        settings = {key: np.repeat(values, self.repeats) for key, values in self.described.items()}
        measured = map(np.array, zip(*self.outcomes, strict=True))
        return {
            "learning_rate": settings.pop("learning_rate"),
            "batch_size": settings.pop("batch_size"),
            "seed": self.first_seed + np.arange(len(self.outcomes)) % self.repeats,
            **dict(zip(RunOutcome._fields, measured, strict=True)),
            **settings,
        }

    def by_setting(self, column: str) -> np.ndarray:
        """Return a column of the table, with a row for each setting and a column for each seed."""
        return self.table[column].reshape(-1, self.repeats)

    def medians(self, setting: Setting) -> dict[str, Any]:
        place = self.settings.index(setting)
        return {key: values[place] for key, values in self.described.items()} | {
            key: float(np.median(self.by_setting(key)[place])) for key in MEASURES
        }

    @cached_property
    def reached(self) -> np.ndarray:
        """The settings that met the stop rule with every seed."""
        return (self.by_setting("status") == "stopped").all(1) & self.has_goal

    @cached_property
    def best(self) -> Setting | None:
        """The best setting: by passes and not by seconds, so that it is always the same one."""
        if self.reached.any():
            eligible, measure = self.reached, "passes"
        else:
            eligible, measure = (self.by_setting("status") != "diverged").all(1), "loss"
        scores = np.where(eligible, np.median(self.by_setting(measure), 1), np.inf)
        return self.settings[scores.argmin()] if eligible.any() else None

    @property
    def headline(self) -> str:
        if self.best is None:
            return "Every setting diverged. Try lower learning rates."
        best = self.medians(self.best)
        which = ", ".join(f"{key.replace('_', ' ')} {shown(best[key])}" for key in self.described)
        if self.reached.any():
            work = f"{shown(best['passes'])} passes over the rows, {shown(best['steps'])} steps"
            return f"Best: {which}. It met the stop rule with the least work: {work}."
        return f"Best: {which}. It ended with the lowest loss: {best['loss']:.6g}."

    @property
    def notes(self) -> list[str]:
        notes = [_SCALINGS[self.scaling]] if self.scaling else []
        if self.has_goal and not self.reached.any():
            notes.append("No setting met the stop rule with every seed.")
        if self.repeats > 1:
            notes.append(f"Each figure is the median over {self.repeats} seeds.")
        return notes

    @property
    def header(self) -> list[str]:
        return [key.replace("_", " ") for key in (*self.described, *MEASURES, "status")]

    @property
    def lines(self) -> list[list[str]]:
        lines = []
        for setting, statuses in zip(self.settings, self.by_setting("status"), strict=True):
            kinds, counts = np.unique(statuses, return_counts=True)
            mixed = ", ".join(f"{n} {kind}" for kind, n in zip(kinds, counts, strict=True))
            status = mixed if len(kinds) > 1 else str(kinds[0])
            figures = [shown(value) for value in self.medians(setting).values()]
            lines.append([*figures, f"{status} (best)" if setting is self.best else status])
        return lines

    def text(self) -> str:
        table = aligned([self.header, *self.lines], ">  " * (len(self.header) - 1) + "<")
        return "\n".join([self.headline, *self.notes, "", *table])
