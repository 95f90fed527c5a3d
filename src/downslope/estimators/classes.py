"""What the classifiers share: reading labels, and weighting their classes."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from downslope.data.categories import as_categories
from downslope.data.columns import as_column
from downslope.data.messages import listing
from downslope.estimators.base import Estimator
from downslope.estimators.blocks import (
    class_totals,
    looked_up,
)
from downslope.estimators.reading import one_for_each_row, read_weights, require_finite
from downslope.problem.partitions import each_block, is_dask


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any
    classes_: np.ndarray

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the rows that are classified rightly."""
        return self._score(accuracy_score, X, y, sample_weight)

    def _read_labels(self, y: Any, X: Any, *, first: bool, classes: Any = None) -> np.ndarray:
        """Return each label's position in `classes_`. The `first` labels or `classes` set those."""
        y = self._given_y(y, X)
        if not (type(y) is np.ndarray or is_dask(y)) or y.ndim != 1:
            y = column_or_1d(y, warn=True)
        require_finite(one_for_each_row(y, X, "y"), "y")
        if not first and classes is not None and set(classes) != set(self.classes_.tolist()):
            raise ValueError(f"classes must stay {listing(self.classes_.tolist())}.")
        if not first and type(y) is np.ndarray and y.dtype.kind == self.classes_.dtype.kind != "O":
            codes = self.classes_.searchsorted(y)
            if (self.classes_.take(codes, mode="clip") == y).all():
                return codes
        present, codes = _distinct(y)
        if first:
            if present.dtype.kind in "fO":  # Thrice, or so many distinct labels draw a warning.
                check_classification_targets(np.tile(present, 3))
            known = present if classes is None else np.unique(classes)
            if len(known) < 2:
                raise ValueError(
                    f"A classifier needs two classes or more, but y has one class: {known[0]}. "
                    "For a stream, name them all in partial_fit(X, y, classes=...)."
                )
            self.classes_ = known
        if np.array_equal(present, self.classes_):
            return codes
        unseen = sorted(set(present.tolist()) - set(self.classes_.tolist()))
        if unseen:
            raise ValueError(
                f"y has {listing(unseen)}, but the classes are "
                f"{listing(self.classes_.tolist())}. Give partial_fit all the classes at first."
            )
        return looked_up(np.searchsorted(self.classes_, present), codes)

    def _weights_with_classes(self, sample_weight: Any, codes: Any, restarts: bool) -> Any:
        """Return the rows' weights times their classes'.

        "balanced" goes by the rows of a whole stream, whose count `restarts` at a new fit.
        """
        weights, classes = read_weights(sample_weight, codes), self.classes_
        if restarts:
            self._totals = np.zeros(len(classes))
        if self.class_weight is None:
            return weights
        totals = self._totals = self._totals + class_totals(codes, weights, len(classes))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            factors = totals.sum() / (len(classes) * np.where(totals > 0, totals, np.inf))
        else:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
        return read_weights(looked_up(factors, codes) * (1 if weights is None else weights), codes)


def _distinct(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted labels, and each row's position among them."""
    if is_dask(labels):
        present = np.unique(np.concatenate(each_block(lambda x, _: _distinct(x)[0], labels)))
        return present, labels.map_blocks(present.searchsorted, meta=np.empty(0, np.intp))
    if labels.dtype.kind not in "fiubUO" or len(labels) < 4000:  # Sorting so few is quicker.
        try:
            return np.unique(labels, return_inverse=True)
        except TypeError:
            raise ValueError("y has missing labels, or labels of mixed types.") from None
    found = as_categories(as_column(labels, "y"))
    if found.codes.min() < 0:
        raise ValueError(f"y is missing (NaN) at row {found.codes.argmin()}.")
    return np.array(found.levels, labels.dtype), found.codes
