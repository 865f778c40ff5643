"""Runs any test with all its sizes left open from the first call on, and with NaN past every length."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from eingrad.runtime import cpu
from eingrad.runtime.device import DeviceArray
from eingrad.tracing.calls.family import Family
from eingrad.tracing.function import Function, Operator
from eingrad.tracing.running.runner import Runner

_MOST_POISONED, _FENCE = 64 << 20, 256 << 20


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
        fenced(),
    ):
        yield


def before_a_fence(array):
    """A copy of a NumPy array, right before a long stretch of memory that may not be touched."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + _FENCE), np.uint8)
    fence = ctypes.c_void_p(whole[size:].ctypes.data)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(_FENCE), 0) == 0
    copy = whole[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def fenced():
    """A kernel that goes past the end of an array which it was to keep within kills the process."""
    launch = Runner.launch

    def launched(self, executable, inputs, outputs, observer=None):
        given = [*inputs, *outputs]
        fitted = {k: given[k] for k in executable.compiled.launch_list.fitted}
        # An array that is written in place has one copy. Its first rows may be another argument.
        distinct = {(x.address, x.shape): x for x in fitted.values()}
        copies = {key: cpu.on_cpu(before_a_fence(x.read())) for key, x in distinct.items()}
        own = [copies[x.address, x.shape] if k in fitted else x for k, x in enumerate(given)]
        launch(self, executable, own[: len(inputs)], own[len(inputs) :], observer)
        for k in fitted:
            if k >= len(inputs) or k in self.written:
                given[k].copy_from(own[k])

    with mock.patch.object(Runner, "launch", launched):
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
