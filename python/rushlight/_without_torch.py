"""The package where PyTorch cannot be imported: engines run on NumPy arrays, and nothing else."""

from collections.abc import Callable
from typing import Any, NoReturn

from rushlight import _errors, _native
from rushlight._engine import arrays


class NeedsTorchError(_errors.UnsupportedError, ImportError):
    pass


class _Absent:
    """Stands for a function, a class or a module that needs PyTorch."""

    def __init__(self, name: str, cause: ImportError) -> None:
        self._name, self._cause = name, cause

    def __call__(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise NeedsTorchError(
            f"rushlight.{self._name} needs PyTorch, which could not be imported ({self._cause}); "
            "without it, rushlight.load runs engines on NumPy arrays"
        ) from self._cause

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{self._name}.{name}", self._cause)


def start(package: dict[str, Any], cause: ImportError) -> Callable[[str], Any]:
    """Give the package's `__getattr__`, which has a stand-in for each public name that it lacks."""
    _native.connect(None, arrays.DTYPE_NAMES, arrays.empty, _errors.BY_STATUS)

    def find(name: str) -> Any:
        if name not in package["__all__"]:
            raise AttributeError(f"module 'rushlight' has no attribute {name!r}")
        return _Absent(name, cause)

    return find
