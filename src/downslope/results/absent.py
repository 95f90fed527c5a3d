"""The placeholder for what a fit does not keep."""

from typing import NoReturn


class Absent:
    """Stands for a function of the user's, or an array of rows, that a fit did not keep."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"The function {self.__name__} was not saved with the fit.")

    def __repr__(self) -> str:
        return self.__name__
