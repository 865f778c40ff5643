"""Puts our work on a GPU in order with PyTorch's, or into a CUDA graph that PyTorch is recording."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..runtime.registry import as_device


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextmanager
def in_stream_order(device: Any) -> Iterator[None]:
    """What is launched inside counts as work on PyTorch's current stream of that GPU."""

    def allocate(nbytes: int) -> tuple[Any, int]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return memory, memory.data_ptr()

    ours, stream = as_device(device), torch.cuda.current_stream(device)
    if is_capturing():
        with ours.captured(stream.cuda_stream, allocate):
            yield
        return
    if stream.cuda_stream:  # ours is the default one
        torch.cuda.default_stream(device).wait_stream(stream)
    yield
    ours.lend_to(stream.cuda_stream or None)
