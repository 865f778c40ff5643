"""Every error that eingrad raises. Each also derives from the fitting built-in."""

from __future__ import annotations

from .origin import Origin, here


class Error(Exception):
    """The base of every eingrad error. Its text ends with the user's line."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.origin = origin or here()

    def __str__(self) -> str:
        return self.message + self.origin.quote()


class ArgumentError(Error, ValueError):
    """An argument has a value that makes no sense, or that is not supported."""


class ShapeError(Error, ValueError):
    """Sizes or ranks disagree, or an extent cannot be inferred."""


class BoundsError(Error, IndexError):
    """A subscript leaves its tensor."""


class DTypeError(Error, TypeError):
    """A value has the wrong type for what is asked of it."""


class TraceError(Error, TypeError):
    """A traced value was used as if it were known, or outside the function that made it."""


class DivisionError(Error, ZeroDivisionError):
    """An integer was divided by zero."""


class NotFiniteError(Error, FloatingPointError):
    """A NaN or an infinity appeared where it is not allowed."""


class GradientError(Error, ValueError):
    """A gradient cannot be derived, or does not match finite differences."""


class FileError(Error, OSError):
    """A file is missing, damaged, or not what it should be."""


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


class DeviceError(Error, RuntimeError):
    """A device or target cannot be used."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device has too little memory for a tensor or a program."""


def in_bytes(size: int) -> str:
    """Write a size in MiB or GiB, for a message."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0]
