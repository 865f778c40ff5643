"""A GPU's memory, and the way there from the host's."""

from __future__ import annotations

import ctypes
from functools import cached_property
from typing import Any

from ...base.errors import OutOfMemoryError, in_bytes
from ...base.forks import fork_safe_lock
from ...base.integers import rounded_up
from ...dsl.ir.primitives import Array
from ..executable import address_of
from .context import Context, capture
from .driver import STREAM, api

_ATOMIC_WORD = 4  # an atomic on a narrower type touches the whole word
_STAGING_BYTES, _STAGING_ALIGNMENT = 32 << 20, 256


class Allocation:
    """Device memory that is freed, in stream order, when this is."""


class Memory:
    def __init__(self, context: Context, index: int, model: str) -> None:
        self._context, self._model = context, model
        driver, properties = api(), api().CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        # Left alone, a pool gives its memory back at each synchronisation. Others share the default one.
        self._pool = context.call("cuMemPoolCreate", properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        context.call("cuMemPoolSetAttribute", self._pool, threshold, driver.cuuint64_t(2**64 - 1))
        self._staged_bytes, self._staging_lock = 0, fork_safe_lock()

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        size = rounded_up(max(nbytes, 1), _ATOMIC_WORD)
        if recording := capture.get():
            return recording.allocate(size)
        try:
            address = int(self._context.call("cuMemAllocFromPoolAsync", size, self._pool, STREAM))
        except OutOfMemoryError as error:
            free, total = map(in_bytes, self._context.call("cuMemGetInfo"))
            raise OutOfMemoryError(
                f"the {self._model} has too little memory: this needs {in_bytes(size)} more, and "
                f"{free} of {total} is free; use a smaller batch or model"
            ) from error
        allocation = Allocation()
        self._context.release_with(allocation, ("cuMemFreeAsync", address, STREAM))
        return allocation, address

    def _pinned(self, nbytes: int) -> int:
        return int(self._context.call("cuMemHostAlloc", nbytes, 0))

    @cached_property
    def _staging(self) -> int:
        return self._pinned(_STAGING_BYTES)

    def upload(self, address: int, array: Array) -> None:
        """Queue a copy of the array as it is now.

        One from ordinary memory may wait for the stream, so all but the largest go through pinned memory.
        """
        source, nbytes = address_of(array), array.nbytes

        def send(through: int, stream: int) -> None:
            ctypes.memmove(through, source, nbytes)
            self._context.call("cuMemcpyHtoDAsync", address, through, nbytes, stream)

        if recording := capture.get():
            send(self._pinned(nbytes), recording.stream)  # never freed: each replay reads it
        elif nbytes > _STAGING_BYTES:
            self._context.call("cuMemcpyHtoDAsync", address, source, nbytes, STREAM)
        else:
            with self._staging_lock:
                if self._staged_bytes + nbytes > _STAGING_BYTES:
                    self._context.call("cuStreamSynchronize", STREAM)
                    self._staged_bytes = 0
                send(self._staging + self._staged_bytes, STREAM)
                self._staged_bytes += rounded_up(nbytes, _STAGING_ALIGNMENT)
