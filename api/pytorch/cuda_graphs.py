"""Lets PyTorch record our kernels in its CUDA graphs, as `mode="reduce-overhead"` has it do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..runtime.registry import as_device


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def joining_capture(leaves: Iterable[Any]) -> AbstractContextManager[None]:
    """Inside, a call on these arguments goes into the graph that is being recorded, on that one's memory."""
    device = next((x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda), None)
    if device is None:
        return contextlib.nullcontext()

    def allocate(nbytes: int) -> tuple[Any, int]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return memory, memory.data_ptr()

    return as_device(device).captured(torch.cuda.current_stream(device).cuda_stream, allocate)
