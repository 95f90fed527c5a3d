"""`Clustered`, the request for errors that allow for dependence within groups of rows."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Clustered:
    """Errors that assume only that rows with different values of `column` are independent.

    They have statsmodels' small-sample factor, G/(G − 1)·(n − 1)/(n − p) for G clusters, and their
    intervals use Student's t on G − 1 degrees of freedom (Cameron and Miller, 2015).
    """

    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(
                f"Clustered takes the name of a column, not a {type(self.column).__name__}. "
                "Put the clusters' labels in the table."
            )


type Errors = Literal["auto", "classical", "sandwich"] | Clustered | None
