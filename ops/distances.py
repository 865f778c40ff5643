"""Norms, and the distances between vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.tensor import Tensor
from .axes import Dims, at, axes_of, axis_of, broadcast_shapes
from .creation import zeros
from .formulas import with_gradient_of
from .pointwise import where
from .reductions import amax, amin, norm, p_norm, require_floats
from .triangles import triu_indices
from .views import broadcast_tensors

# How PyTorch may trade digits for speed. Differences are as fast here, so all three keep their digits.
_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


@op
def vector_norm(
    x: TensorLike, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Compute the norm of order `ord` of the elements along `dim`."""
    return norm(x.to(dtype=dtype), ord, dim, keepdim)


@op
def matrix_norm(
    A: TensorLike,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> Tensor:
    """Compute the Frobenius norm, or the extreme sum of a column (1, -1) or of a row (inf, -inf)."""
    if len(axes_of(dim, A.ndim)) != 2 or len(dim) != 2:
        raise ShapeError(f"a matrix norm needs two axes, not {dim} of shape {A.shape}")
    if ord == "fro":
        return vector_norm(A, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ArgumentError(f"ord must be 'fro', 1, -1, inf or -inf, not {ord!r}")
    sums = vector_norm(A, 1, dim[0 if abs(ord) == 1 else 1], True, dtype=dtype)
    return (amax if ord > 0 else amin)(sums, dim, keepdim)


@op
def vector_or_matrix_norm(
    A: TensorLike,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> Tensor:
    """Compute `matrix_norm` over two axes, and `vector_norm` over one or with no `ord`."""
    axes = range(A.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return norm(A.to(dtype=dtype), 2 if ord is None else ord, dim, keepdim)
    return matrix_norm(A, ord, tuple(axes), keepdim, dtype=dtype)


@op
def renorm(input: TensorLike, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm is above `maxnorm`."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ArgumentError(f"renorm cannot keep {p}-norms of shape {input.shape} below {maxnorm}")
    others = [axis for axis in range(input.ndim) if axis != axis_of(dim, input.ndim)]
    lengths = norm(input, p, others, True)
    is_long = lengths > maxnorm
    return input * where(is_long, maxnorm / (where(is_long, lengths, 1) + 1e-7), 1)


@op(autocast="float32")
def dist(input: TensorLike, other: TensorLike, p: float = 2) -> Tensor:
    """Compute the p-norm of `input - other`."""
    return norm(input - other, p)


@op(autocast="float32")
def pairwise_distance(
    x1: TensorLike, x2: TensorLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Compute the p-norm of `x1 - x2 + eps` along the last axis."""
    return norm(x1 - x2 + eps, p, -1, keepdim)


@op(autocast="float32")
def cdist(
    x1: TensorLike, x2: TensorLike, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]
) -> Tensor:
    """Compute the distance, by the p-norm, from each row of `x1` to each row of `x2`."""
    require_floats(x1, "cdist")
    if p < 0 or compute_mode not in _COMPUTE_MODES:
        raise ArgumentError(f"cdist has no p of {p} with a compute_mode of {compute_mode!r}")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"cdist needs rows of one length, not shapes {x1.shape} and {x2.shape}")
    shape = (*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])
    if not x1.shape[-1]:
        return zeros(shape, dtype=x1.dtype)

    def distance(*b: Scalar, i: Scalar, j: Scalar) -> Scalar:
        def reducer(kind: str, f: Callable[[Scalar], Scalar]) -> Scalar:
            return reduce(kind, lambda k: f(at(x1, (*b, i, k)) - at(x2, (*b, j, k))), x1.shape[-1])

        length = p_norm(reducer, float(p))
        if p < math.inf:
            return length
        # Unlike in a norm, PyTorch gives the whole gradient to each of the differences that tie.
        ties = reducer("sum", lambda gap: where(abs(gap) == length, abs(gap), 0))
        return with_gradient_of(length, ties)

    return compute(distance, shape)


@op(autocast="float32")
def pdist(input: TensorLike, p: float = 2.0) -> Tensor:
    """List the distances between each row of a matrix and the rows after it."""
    if input.ndim != 2:
        raise ShapeError(f"pdist takes a matrix, not shape {input.shape}")
    rows, columns = triu_indices(input.shape[0], input.shape[0], 1)
    return cdist(input, input, p)[rows, columns]


@op(autocast="float32")
def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Find the cosines of the angles between the vectors along `dim`. A length is at least `eps`."""
    whole = broadcast_tensors(x1, x2)[0]
    axis, dtype = axis_of(dim, whole.ndim), (x1 * 1.0 * x2).dtype

    def unit(x: Tensor) -> Tensor:
        # Only `dim` is broadcast yet, so that all pairs of two sets are one matrix product.
        x = x.view((1,) * (whole.ndim - x.ndim) + x.shape).to(dtype.working)
        x = x.expand([n if k == axis else -1 for k, n in enumerate(whole.shape)])
        length = norm(x, 2, axis, True)
        # PyTorch raises it to `eps` behind autograd's back.
        return x / where(length < eps, length - length.detach() + eps, length)

    return (unit(x1) * unit(x2)).sum(axis).to(dtype)
