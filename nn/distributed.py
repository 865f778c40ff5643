"""Data-parallel training on `torch.distributed`: each process has a whole model and part of a batch."""

from __future__ import annotations

import atexit
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from .. import ops
from ..base.errors import ArgumentError, DeviceError, GradientError, first_line
from ..base.extras import require
from ..dsl.ir.dtypes import FLOAT32, FLOAT64
from ..tracing.differentiate import unreached_among, with_unreached
from ..tracing.function import Function, jit
from ..tracing.random import default_generator
from ..tracing.tensor import Tensor, from_dlpack
from .module import Module

Rows = TypeVar("Rows", bound=Any)  # an array of any library
_SLOT_ALIGNMENT = 16  # elements, so that each gradient starts on a cache line
_PATIENCE = timedelta(hours=6)  # one rank may be tuning; gloo notices a dead one at once
_NCCL_PATIENCE = timedelta(minutes=10)  # NCCL cannot tell a dead rank from a slow one
_SEED_STEP = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Step:
    """A training step. Call it with this process's part of a batch, to get the mean loss.

    `program` is the compiled function of the batch that takes the time: the one to tune or profile.
    `finish` does what is left, with that function's result.
    """

    program: Function[Any]
    finish: Callable[[Any], Tensor]

    def __call__(self, *batch: Any) -> Tensor:
        return self.finish(self.program(*batch))


class World:
    """Joins the processes that `torchrun` started, so that they can train one model together.

    Without `torchrun`, or with `alone`, it is this process only, and PyTorch is not needed. On "cuda",
    each takes the GPU of its local rank, and they talk through NCCL; otherwise through gloo.

    >>> world, model = eg.World(), nn.Linear(4, 1)
    >>> world.share(model)
    >>> world.rank, world.size, world.part_of(np.zeros((8, 4))).shape
    (0, 1, (8, 4))
    """

    def __init__(self, device: str = "cpu", *, alone: bool = False) -> None:
        launch = {} if alone else dict(os.environ)
        self.rank, self.size = int(launch.get("RANK", 0)), int(launch.get("WORLD_SIZE", 1))
        self.device = device
        if self.size == 1:
            return
        self._torch = require("torch", "torch")
        if device == "cuda":
            self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        with self._talking() as distributed:
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=_PATIENCE)
                # Its threads must end while Python still runs, or the process aborts.
                atexit.register(
                    lambda: distributed.is_initialized() and distributed.destroy_process_group()
                )
            self._hosts = self._devices = None  # the default group
            if device != "cpu":
                self._hosts = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        if device != "cpu":
            self._require_own_device()
            with self._talking() as distributed:
                self._torch.cuda.set_device(self.device)
                self._devices = distributed.new_group(backend="nccl", timeout=_NCCL_PATIENCE)

    def _require_own_device(self) -> None:
        """All processes raise together, as one that went on would wait for the others."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        places: list[Any] = [None] * self.size
        own = platform.node(), visible, self.device
        with self._talking() as distributed:
            distributed.all_gather_object(places, own, self._hosts)
        if shared := [place[2] for place in places if places.count(place) > 1]:
            raise ArgumentError(
                f"several processes would use {shared[0]}; say 'cuda', and each takes a GPU of its own"
            )

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes files and reports."""
        return self.rank == 0

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        try:
            yield self._torch.distributed
        except (RuntimeError, ValueError) as error:
            reason = first_line(error)
            raise DeviceError(
                f"rank {self.rank} cannot reach the others, so one may have died: {reason}"
            ) from error

    def share(self, model: Module) -> None:
        """Give every process the first one's weights and buffers, and a random stream of its own."""
        if self.size == 1:
            return
        state = default_generator.state.cpu().clone()
        self._meet()
        with self._talking() as distributed:
            for x in (*model.parameters(), *model.buffers(), state):
                group = self._hosts if x.device == "cpu" else self._devices
                distributed.broadcast(self._torch.from_dlpack(x), 0, group)
        offset = np.array([self.rank, 0], np.uint64) * _SEED_STEP
        default_generator.state.assign(state.numpy() + offset.view(np.int64))

    def part_of(self, batch: Rows) -> Rows:
        """Take this process's rows of an array."""
        rows, rest = divmod(len(batch), self.size)
        if rest:
            raise ArgumentError(
                f"a batch of {len(batch)} cannot be split evenly among {self.size} processes"
            )
        part: Rows = batch[self.rank * rows : (self.rank + 1) * rows]
        return part

    def total(self, *numbers: float) -> list[float]:
        """Sum each number over all processes. Each of them must call this, and waits for the rest."""
        if self.size == 1:
            return list(numbers)
        with self._talking() as distributed:
            totals = self._torch.tensor(numbers, dtype=self._torch.float64)
            distributed.all_reduce(totals, group=self._hosts)
        return list(totals.tolist())

    def _meet(self) -> None:
        """The long waits are gloo's. NCCL is only entered once all ranks are known to be there."""
        if self._devices:
            self.total(0)

    def _sum_in_place(self, x: Tensor) -> None:
        self._meet()
        with self._talking() as distributed:
            distributed.all_reduce(self._torch.from_dlpack(x), group=self._devices)

    def step(
        self,
        params: Sequence[Tensor],
        slopes: Callable[..., tuple[Tensor, list[Tensor]]],
        update: Callable[[list[Tensor]], object],
    ) -> Step:
        """Make a training step whose gradients are averaged over all processes.

        `slopes(*batch)` gives a loss and the gradients of `params`, and `update` gets their means.
        """
        if self.size > 1:
            averaging = _Averaging(self, params, slopes, update)
            return Step(averaging.fill, averaging.finish)

        @jit
        def step(*batch: Any) -> Tensor:
            loss, grads = slopes(*batch)
            update(grads)
            return loss

        return Step(step, finish=lambda loss: loss)


class _Averaging:
    """Two programs, with one all-reduce between them. The first writes straight into its buffer."""

    def __init__(
        self,
        world: World,
        params: Sequence[Tensor],
        slopes: Callable[..., tuple[Tensor, list[Tensor]]],
        update: Callable[[list[Tensor]], object],
    ) -> None:
        shapes = [(), *(param.shape for param in params)]
        sizes = [1, *(param.numel() for param in params)]
        starts = list(accumulate((size + -size % _SLOT_ALIGNMENT for size in sizes), initial=0))
        dtype = FLOAT64 if any(param.dtype is FLOAT64 for param in params) else FLOAT32
        self._world, self._flat = world, ops.zeros(starts[-1], dtype=dtype, device=params[0].device)
        # Tensors of their own on the same memory: writing through a view would rewrite all of its base.
        slots = [
            from_dlpack(self._flat[start : start + size].view(shape))
            for start, size, shape in zip(starts, sizes, shapes, strict=False)
        ]

        @jit
        def fill(*batch: Any) -> list[int]:
            loss, grads = slopes(*batch)
            for slot, value in zip(slots, (loss, *grads), strict=True):
                slot.assign(value)
            return unreached_among(grads)

        @jit
        def apply(unused: list[int]) -> Tensor:
            loss, *grads = (slot / world.size for slot in slots)
            grads = [
                grad.to(param.dtype.working) for grad, param in zip(grads, params, strict=True)
            ]
            update(with_unreached(grads, unused))
            return loss

        self.fill, self._apply, self._count = fill, apply, len(params)
        self._unused: list[int] | None = None  # by the loss of every process

    def finish(self, unused: list[int]) -> Tensor:
        """Average the gradients, and update. `unused` are those that this process's loss lacks."""
        if self._unused is None:
            votes = self._world.total(*(k in unused for k in range(self._count)))
            self._unused = [k for k, vote in enumerate(votes) if vote == self._world.size]
        if not set(unused).issuperset(self._unused):
            raise GradientError(
                "the loss now uses a parameter that no process used in the first step; make "
                "another step with world.step for this loss"
            )
        self._world._sum_in_place(self._flat)
        return self._apply(self._unused)
