"""The exceptions and the warning that Rushlight raises."""


class Error(RuntimeError):
    """The base of Rushlight's own errors. It is a RuntimeError, as most of PyTorch's are."""

    __module__ = "rushlight"


class Warning(UserWarning):
    """Given once for each cause of work that is left to PyTorch."""

    __module__ = "rushlight"


class ArgumentError(Error, TypeError, ValueError):
    """An argument is not one that the function takes, or that a trace covers."""


class UnsupportedError(Error):
    """Something cannot run natively, and may not be left to PyTorch."""


class OutOfRangeError(Error, IndexError):
    """An index held in a tensor is out of range."""


class DivisionByZeroError(Error, ZeroDivisionError):
    """An integer was divided by zero."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""


class FileError(Error):
    """A file is truncated, altered, too new, or of another kind."""


# Indexed by rush_status.
BY_STATUS = (
    Error,
    Error,
    UnsupportedError,
    OutOfMemoryError,
    OutOfRangeError,
    DivisionByZeroError,
    Error,
    Error,
    OSError,
    FileError,
    Error,
)
