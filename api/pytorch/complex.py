"""Complex values, for which we have no dtype, and the operators on them that rotary embeddings need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from .. import ops
from ..dsl.ir.dtypes import as_dtype
from ..dsl.ir.values import Shape
from ..ops.axes import axis_of
from ..tracing.tensor import Tensor, tensor
from .aten import OPERATORS as ON_REALS
from .table import Function, Table


@dataclass(frozen=True, eq=False)
class Complex:
    """Two real tensors, interleaved as PyTorch has them, so that `view_as_real` is a view too."""

    pairs: Tensor

    @staticmethod
    def of(real: Tensor, imag: Any) -> Complex:
        imag = imag if isinstance(imag, Tensor) else ops.full((), imag, dtype=real.dtype)
        return Complex(ops.stack(ops.broadcast_tensors(real, imag), -1))

    @property
    def real(self) -> Tensor:
        return ops.select(self.pairs, -1, 0)

    @property
    def imag(self) -> Tensor:
        return ops.select(self.pairs, -1, 1)

    @property
    def shape(self) -> Shape:
        return self.pairs.shape[:-1]

    def clone(self) -> Complex:
        return Complex(self.pairs.clone())

    def assign(self, value: Any) -> Complex:
        self.pairs.assign(_as_complex(value).pairs)
        return self


def is_complex(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return any(map(is_complex, example))
    return isinstance(example, torch.Tensor) and example.is_complex()


def touches_complex(node: Node) -> bool:
    return any(is_complex(x.meta.get("val")) for x in (node, *node.all_input_nodes))


def as_real(x: Any) -> Any:
    """One of PyTorch's tensors, with the parts on a last axis if it is complex."""
    return torch.view_as_real(x.detach().resolve_conj()) if is_complex(x) else x


def constant(x: Any) -> Tensor | Complex:
    """Our copy of one of PyTorch's tensors."""
    return Complex(tensor(as_real(x))) if is_complex(x) else tensor(x)


def converted(result: Any, example: Any) -> Any:
    """In the dtype that PyTorch gave it, which is all that a cast or a promotion has to do."""
    if not isinstance(example, torch.Tensor):
        return result
    if example.is_complex():
        return Complex(_as_complex(result).pairs.to(as_dtype(example.dtype.to_real())))
    if isinstance(result, Complex):
        result = (result.pairs != 0).any(-1) if example.dtype is torch.bool else result.real.clone()
    return result.to(as_dtype(example.dtype))


def _parts(x: Any) -> tuple[Any, Any]:
    """The imaginary part of what is real is None, so that no product is spent on it."""
    return (x.real, x.imag) if isinstance(x, Complex | complex) else (x, None)


def _as_complex(x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    real, imag = _parts(x)
    return Complex.of(real if isinstance(real, Tensor) else tensor(real, "float64"), imag or 0)


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex.of(size * angle.cos(), size * angle.sin())


OPERATORS = Table(
    view_as_complex=Complex,
    view_as_real=lambda z: z.pairs,
    complex=Complex.of,
    polar=_polar,
    real=lambda z: z.real,
    imag=lambda z: z.imag,
    neg=lambda z: Complex(-z.pairs),
    exp=lambda z: _polar(z.real.exp(), z.imag),
    clone=Complex.clone,
    detach=lambda z: Complex(z.pairs.detach()),
    copy=lambda x, source, non_blocking=False: _as_complex(x).clone().assign(source),
    sym_size=lambda z, dim: z.shape[dim],
    sym_numel=lambda z: z.real.numel(),
    _assert_tensor_metadata=ON_REALS["_assert_tensor_metadata"],
)
_implements = OPERATORS.implements


@_implements("alias", "contiguous", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
@_implements("_to_copy", "type_as")
def _itself(x: Any, *_: Any, **__: Any) -> Any:
    """`converted` and `aliasing` do the rest."""
    return x


@_implements("to")
def _to(x: Any, *args: Any, dtype: Any = None, copy: bool = False) -> Any:
    flags = [flag for flag in args if isinstance(flag, bool)]  # `non_blocking`, and then `copy`
    return x.clone() if copy or any(flags[1:]) else x


@_implements("conj", "_conj", "conj_physical", "_conj_physical")
def _conjugate(z: Complex) -> Complex:
    return Complex.of(z.real, -z.imag)


@_implements("mul")
def _product(x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    if b is None or d is None:
        return Complex.of(a * c, a * d if b is None else b * c)
    return Complex.of(a * c - b * d, a * d + b * c)


def _sum(add: Function, x: Any, y: Any, alpha: Any = 1) -> Complex:
    if alpha != 1:
        y = _product(_as_complex(y), alpha) if isinstance(y, Tensor | Complex) else y * alpha
    (a, b), (c, d) = _parts(x), _parts(y)
    real = add(a, c)
    return Complex.of(real, b if d is None else add(ops.zeros_like(real) if b is None else b, d))


OPERATORS |= {"add": partial(_sum, ops.add), "sub": partial(_sum, ops.sub)}


def _shaped(view: Function, f: Function, z: Any, *args: Any) -> Any:
    """For an operator that is a `view` of some shape, which the real part shows."""
    real = f(*(x.real if isinstance(x, Complex) else x for x in (z, *args)))
    return Complex(view(z.pairs, [*real.shape, 2])) if isinstance(z, Complex) else real


def _along_axis(f: Function, place: int, z: Complex, *args: Any) -> Any:
    """For views whose argument at `place` is an axis. Counted from the end, it skips the pairs."""
    views = f(z.pairs, *(x - (x < 0) if k == place else x for k, x in enumerate(args)))
    return Complex(views) if isinstance(views, Tensor) else list(map(Complex, views))


def _by_parts(f: Function, z: Complex, *args: Any) -> Complex:
    return Complex.of(f(z.real, *args), f(z.imag, *args))


def _joined(join: Function, zs: Sequence[Any], dim: int = 0) -> Complex:
    # PyTorch lets an empty vector join tensors of any shape.
    zs = [z for z in zs if z.shape != (0,)] or zs
    return Complex(join([_as_complex(z).pairs for z in zs], dim - (dim < 0)))


@_implements("permute")
def _permute(z: Complex, dims: Sequence[int]) -> Complex:
    rank = len(z.shape)
    return Complex(z.pairs.permute([*(axis_of(dim, rank) for dim in dims), rank]))


@_implements("transpose", "t")
def _transpose(z: Complex, first: int = 0, second: int = -1) -> Complex:
    return Complex(z.pairs.transpose(*(axis_of(dim, len(z.shape)) for dim in (first, second))))


_RESHAPES = "_unsafe_view flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"
_CUTS = {
    "narrow": 0,
    "select": 0,
    "slice": 0,
    "unbind": 0,
    "chunk": 1,
    "split": 1,
    "split_with_sizes": 1,
}
OPERATORS |= {name: partial(_shaped, ops.view, ON_REALS[name]) for name in _RESHAPES.split()}
OPERATORS |= {
    name: partial(_shaped, ops.expand, ON_REALS[name]) for name in ("expand", "expand_as")
}
OPERATORS |= {name: partial(_along_axis, ON_REALS[name], place) for name, place in _CUTS.items()}
OPERATORS |= {
    name: partial(_by_parts, ON_REALS[name])
    for name in ("gather", "index", "index_select", "repeat")
}
OPERATORS |= {"cat": partial(_joined, ops.cat), "stack": partial(_joined, ops.stack)}
