"""`Fits`, the results of many fits."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from downslope.data.splits.keys import Keys
from downslope.problem.objective import Objective
from downslope.problem.unseen import Unseen
from downslope.results.many.store import Results
from downslope.results.many.summary import ManySummary, table_of
from downslope.results.pages import render
from downslope.results.prediction import Scale
from downslope.results.recipes import described, rebuilt
from downslope.results.result import Result, Setup
lazy from downslope.api.many.predicting import predict_each
lazy from downslope.plot.many import picture_of_many, write_many_report
lazy from downslope.plot.subjects import FitLike
lazy from downslope.results.derived import Derived
lazy from downslope.results.many.derived import derive_each
lazy from downslope.results.many.saving import save_many

type FitMaker[F] = Callable[[Result, Objective | None, Setup], F]
"""Makes one fit of its parts. It is `Fit`, which imports this module for its bootstrap."""


class Fits[F: FitLike]:
    """Independent fits of one model. `fits[key]` is an ordinary `Fit`.

    Its arrays are in the order of `keys`, or in the shape of `y` without the fitted axis, with
    xarray's labels if `y` had them. A fit that failed has NaN for its values.
    """

    def __init__(
        self,
        make_fit: FitMaker[F],
        results: Results,
        index: Keys,
        setup: Setup,
        objective_of: Callable[[int], Objective] | None = None,
        measure: Callable[[], None] | None = None,
    ) -> None:
        self._make_fit, self.results, self.index, self.setup = make_fit, results, index, setup
        self.objective_of = objective_of  # For pictures. Saved or pickled fits hold no rows.
        self._measure = measure  # Adds the fits' goodness to `results`, from their rows.

    @property
    def keys(self) -> list[Any]:
        """The groups' labels, sorted, or the indices of an array. Several make a tuple."""
        return self.index.values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @cached_property
    def params(self) -> dict[str, Any]:
        return {name: self.index.shaped(x, name) for name, x in self.results.params().items()}

    @cached_property
    def stderr(self) -> dict[str, Any]:
        return {name: self.index.shaped(x, name) for name, x in self.results.stderr().items()}

    @cached_property
    def status(self) -> Any:
        """That of `Fit`, or "failed"."""
        return self.index.shaped(self.results.statuses(), "status")

    @cached_property
    def loss(self) -> Any:
        return self.index.shaped(self.results.columns["loss"].copy(), "loss")

    @cached_property
    def rows(self) -> Any:
        return self.index.shaped(self.results.columns["rows"].copy(), "rows")

    @cached_property
    def reasons(self) -> dict[Any, str]:
        """Why each failed fit did, by key."""
        return {self.keys[at]: reason for at, reason in sorted(self.results.reasons.items())}

    @cached_property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: keys, status, values and errors, loss, rows and reason."""
        return table_of(self.results, self.index)

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys)

    def __contains__(self, key: object) -> bool:
        with suppress(KeyError):
            return self.index.position(key) >= 0
        return False

    def __getitem__(self, key: object) -> F:
        return self.fit_at(self.index.position(key))

    def items(self) -> Iterator[tuple[Any, F]]:
        return ((key, self.fit_at(position)) for position, key in enumerate(self.keys))

    def fit_at(self, position: int) -> F:
        """Return the fit in this row of `table`."""
        objective = None
        if self.objective_of is not None:
            with suppress(TypeError, ValueError):  # That is why it failed.
                objective = self.objective_of(position)
        return self._make_fit(self.results.result(position), objective, self.setup)

    def predict(
        self, data: object, by: object = None, *, scale: Scale = "model", unseen: Unseen = "raise"
    ) -> Any:
        """Return the models' outputs.

        Rows that have the columns of the groups, or labels in `by`, each get their own fit's.
        Other rows go to every fit: the result has a row for each group, or is shaped like `y`.
        `scale` and `unseen` are as in `Fit.predict`, and "nan" also covers a group with no fit.
        """
        return predict_each(self.results, self.index, data, by, scale, unseen)

    def derive(self, quantity: str | Callable[..., Any], level: float = 0.95) -> Derived:
        """Return what `Fit.derive` does, with arrays for `value`, `stderr`, `low` and `high`."""
        found = derive_each(self.results, quantity, level)
        return Derived(*(self.index.shaped(x, name) for name, x in found._asdict().items()))

    def plot(self, *keys: Any, show: str | None = None, ax: Any = None) -> Any:
        """Draw small panels of the fits over their rows, or maps of the parameters for an image.

        Args:
            keys: The fits to draw. By default all of them, or the worst if there are many.
            show: "curves", "params" or "stderr".
        """
        return picture_of_many(self, [self.index.position(key) for key in keys], show, ax)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, which lists the failed and the worst fits first."""
        write_many_report(self, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `ds.load`, whole or not at all. It holds no code and no rows."""
        self._keep_goodness()
        save_many(path, self.results, self.index, self.setup)

    def _keep_goodness(self) -> None:
        if self._measure is not None:
            self._measure()
            self._measure = None

    def __reduce__(self) -> tuple[type[Fits[F]], tuple[FitMaker[F], Results, Keys, Setup]]:
        self._keep_goodness()
        setup = {name: rebuilt(described(value)) for name, value in self.setup.items()}
        return type(self), (self._make_fit, self.results, self.index, setup)

    def __repr__(self) -> str:
        return ManySummary.of(self.results, self.index).text()

    def _repr_html_(self) -> str:
        return render("many.html", summary=ManySummary.of(self.results, self.index))
