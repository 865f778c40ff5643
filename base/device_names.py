"""`device`: a device's name, which can be taken apart as PyTorch's can."""

from __future__ import annotations

import re

from .errors import DeviceError


class device(str):
    """The name of a device, such as "cpu", "cuda" or "cuda:1", with its `type` and its `index`.

    It is a string, so either can be given wherever one is asked for. "cuda" equals "cuda:0".
    """

    __slots__ = ()

    def __new__(cls, type: object, index: int | None = None) -> device:
        name = str(type) if index is None else f"{type}:{index}"
        if not re.fullmatch("cpu|cuda(:[0-9]+)?", name):
            raise DeviceError(f"device {name!r} is not supported; use 'cpu' or 'cuda'")
        return super().__new__(cls, name)

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        number = self.partition(":")[2]
        return int(number) if number else None

    def __eq__(self, other: object) -> bool:
        return str(self).removesuffix(":0") == str(other).removesuffix(":0")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self).removesuffix(":0"))
