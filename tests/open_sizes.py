"""Runs any test with all its sizes left open from the first call on, and with NaN past every length."""

import ctypes
import math
from contextlib import contextmanager
from unittest import mock

from eingrad.runtime import cpu
from eingrad.runtime.device import DeviceArray
from eingrad.tracing.calls.family import Family
from eingrad.tracing.function import Function, Operator

_MOST_POISONED = 64 << 20


@contextmanager
def poisoned():
    """Fresh memory holds NaN, or -1, so that whatever takes in padding shows it."""
    empty, address = DeviceArray.empty, cpu._Arena.address

    def filled(shape, dtype, device, pooled=False):
        array = empty(shape, dtype, device, pooled)
        if device.is_host and pooled and dtype.itemsize > 1:
            ctypes.memset(
                array.address, 255, min(math.prod(shape) * dtype.itemsize, _MOST_POISONED)
            )
        return array

    def arena(size):
        ctypes.memset(start := address(cpu._arena, size), 255, min(size, _MOST_POISONED))
        return start

    with (
        mock.patch.object(DeviceArray, "empty", filled),
        mock.patch.object(cpu._arena, "address", arena),
    ):
        yield


@contextmanager
def all_sizes_open():
    """Yields a list of the lines that pin a size."""
    pins, pin = [], Family._pin

    def noted(self, found):
        pins.append(found.origin)
        pin(self, found)

    with (
        mock.patch.object(Function, "_patience", 0),
        mock.patch.object(Operator, "_patience", 0),
        mock.patch.object(Family, "_pin", noted),
        poisoned(),
    ):
        yield pins
