"""Reductions. Given a lambda, each reduces over its indices; given a tensor, it is PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, cast, overload

from ..base.errors import ArgumentError, DTypeError
from ..dsl.capture import ShapeHint
from ..dsl.ir.dtypes import BOOL, DType, as_dtype
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import Lambda, TensorLike, compute, reduce
from ..tracing.tensor import Shaped, Tensor
from .axes import Dims, axes_of, axis_of
from .pointwise import detach, exp, log, maximum, minimum, sqrt, where
from .selection import take_along
from .signatures import Extremes, Params, Reduction

# reducer(kind, f) reduces f(element), or with no f the elements themselves, along the chosen axes.
Reducer = Callable[..., Scalar]

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def reducer_at(x: Tensor, axes: Sequence[int], indices: Sequence[Any]) -> Reducer:
    """Make a reducer of `x` along `axes`, at the position that `indices` give its other axes."""

    def element(k: Sequence[Scalar]) -> Scalar:
        along = dict(zip(axes, k, strict=True))
        at: list[Scalar] = [along.get(axis, index) for axis, index in enumerate(indices)]
        return x[*at]

    def reducer(kind: str, f: Callable[[Scalar], Scalar] = lambda value: value) -> Scalar:
        return reduce(kind, lambda *k: f(element(k)), [x.shape[axis] for axis in axes])

    return reducer


def along(x: Tensor, dim: Dims, keepdim: bool, f: Callable[[Reducer], Scalar]) -> Tensor:
    """Compute `f(reducer)` for each position of the axes that `dim` does not name."""
    axes = axes_of(dim, x.ndim)
    kept = [axis for axis in range(x.ndim) if keepdim or axis not in axes]

    def element(*i: Scalar) -> Scalar:
        given = dict(zip(kept, i, strict=True))
        return f(reducer_at(x, axes, [given.get(axis) for axis in range(x.ndim)]))

    return compute(element, [1 if axis in axes else x.shape[axis] for axis in kept])


def _also_over_indices(f: Callable[Concatenate[Any, Params], object]) -> Reduction[Params]:
    """Make an operator of `f` that, given a lambda for the tensor, reduces over its indices."""
    compiled: Callable[..., Any] = op(f)

    @functools.wraps(f)
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(input):
            return reduce(f.__name__, input, *args, **kwargs)
        if isinstance(input, Scalar):
            raise DTypeError(
                f"{f.__name__} reduces a function of indices, "
                f"as in eg.{f.__name__}(lambda k: x[i, k]), not one element"
            )
        return compiled(input, *args, **{_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items()})

    return cast("Reduction[Params]", function)


def _reduce_in_dtype(kind: str, x: Tensor, dim: Dims, keepdim: bool, dtype: object) -> Tensor:
    if dtype is None:
        return along(x, dim, keepdim, lambda reducer: reducer(kind))
    return along(x.to(as_dtype(dtype)), dim, keepdim, lambda reducer: reducer(kind).to(dtype))


def require_floats(x: Tensor, name: str) -> None:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name} needs floats, not {x.dtype}; convert with .float()")


@_also_over_indices
def sum(
    input: TensorLike, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Add up a tensor's elements along `dim`, or a function's values over its indices.

    `sum(f, shape=None, where=None)` is the form for index notation. It gives an element inside a
    lambda, and a 0-d tensor anywhere else. Its arguments are:

        f: A function from indices to the term to add.
        shape: The indices' extents. One that is None or not given is inferred from the reads.
        where: A function from the same indices to a condition. Terms that fail it are not read.

    >>> x = eg.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> eg.sum(x, dim=1).tolist()
    [3.0, 7.0]
    >>> eg.compute(lambda i: eg.sum(lambda j: x[i, j], where=lambda j: j <= i)).tolist()
    [1.0, 7.0]
    """
    return _reduce_in_dtype("sum", input, dim, keepdim, dtype)


@_also_over_indices
def prod(
    input: TensorLike, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Multiply a tensor's elements along `dim`, or a function's values over its indices.

    `prod(f, shape=None, where=None)` takes what `sum` takes. With no terms it gives 1.

    >>> eg.prod(lambda k: k + 1, 5).item()
    120
    """
    return _reduce_in_dtype("prod", input, dim, keepdim, dtype)


@_also_over_indices
def mean(
    input: TensorLike, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Average a tensor's elements along `dim`, or a function's values over its indices.

    `mean(f, shape=None, where=None)` takes what `sum` takes, and counts only the terms that `where`
    keeps. With no terms it gives NaN.

    >>> x = eg.tensor([1.0, -9.0, 2.0])
    >>> eg.mean(lambda k: x[k], where=lambda k: x[k] > 0).item()
    1.5
    """
    require_floats(input if dtype is None else input.to(dtype), "mean")
    return _reduce_in_dtype("mean", input, dim, keepdim, dtype)


@_also_over_indices
def logsumexp(input: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Compute `log(sum(exp(...)))` without overflow, along `dim` or over a function's indices.

    `logsumexp(f, shape=None, where=None)` takes what `sum` takes. With no terms it gives -inf.

    >>> x = eg.tensor([1.0, 2.0])
    >>> eg.logsumexp(lambda k: 1000 * x[k]).item()
    2000.0
    """
    return along(input, dim, keepdim, lambda reducer: reducer("logsumexp"))


@_also_over_indices
def argmax(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Find the first position of the largest element, or of a NaN.

    `argmax(f, shape=None, where=None)` takes what `sum` takes. A position among several indices
    is counted in row-major order. With no terms it gives 0.

    >>> x = eg.tensor([1.0, -5.0, 3.0])
    >>> eg.argmax(lambda k: abs(x[k])).item()
    1
    """
    return along(input, dim, keepdim, lambda reducer: reducer("argmax"))


@_also_over_indices
def argmin(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Find the first position of the smallest element, or of a NaN.

    `argmin(f, shape=None, where=None)` is the form for index notation, as for `argmax`.

    >>> x = eg.tensor([1.0, -5.0, 3.0])
    >>> eg.argmin(lambda k: abs(x[k] - 4)).item()
    2
    """
    return along(input, dim, keepdim, lambda reducer: reducer("argmin"))


@op
def amax(input: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Take the largest element along `dim`. Ties share the gradient."""
    return along(input, dim, keepdim, lambda reducer: reducer("max"))


@op
def amin(input: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Take the smallest element along `dim`. Ties share the gradient."""
    return along(input, dim, keepdim, lambda reducer: reducer("min"))


def _extremes(x: Tensor, positions: Tensor, dim: int, keepdim: bool) -> Extremes:
    """Read `x` at the winning positions, so that those alone get the gradient."""
    axis = axis_of(dim, x.ndim)
    values = take_along(x, positions, axis)
    return (
        Extremes(values, positions)
        if keepdim
        else Extremes(values.squeeze(axis), positions.squeeze(axis))
    )


@overload
def max(input: Lambda, shape: ShapeHint = None, where: Lambda | None = None) -> Scalar: ...
@overload
def max(input: Shaped, dim: int, keepdim: bool = False) -> Extremes: ...
@overload
def max(input: Shaped, dim: Tensor | None = None) -> Tensor: ...
@_also_over_indices
def max(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor | Extremes:
    """Take the largest of a tensor's elements, or of a function's values over its indices.

    With a `dim`, it returns the values and their indices. With a second tensor, it is `maximum`.
    `max(f, shape=None, where=None)` takes what `sum` takes. Terms that tie share the gradient, and
    with no terms it gives -inf.

    >>> x = eg.tensor([1.0, 3.0, 2.0, 5.0])
    >>> eg.compute(lambda i: eg.max(lambda k: x[2 * i + k], 2)).tolist()
    [3.0, 5.0]
    """
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    return amax(input) if dim is None else _extremes(input, argmax(input, dim, True), dim, keepdim)


@overload
def min(input: Lambda, shape: ShapeHint = None, where: Lambda | None = None) -> Scalar: ...
@overload
def min(input: Shaped, dim: int, keepdim: bool = False) -> Extremes: ...
@overload
def min(input: Shaped, dim: Tensor | None = None) -> Tensor: ...
@_also_over_indices
def min(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor | Extremes:
    """Take the smallest of a tensor's elements, or of a function's values over its indices.

    It has the same forms as `max`. With no terms it gives inf.

    >>> x = eg.tensor([4.0, -3.0, 2.0])
    >>> eg.min(lambda k: x[k], where=lambda k: x[k] > 0).item()
    2.0
    """
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    return amin(input) if dim is None else _extremes(input, argmin(input, dim, True), dim, keepdim)


def _test_along(x: Tensor, dim: Dims, keepdim: bool, f: Callable[[Reducer], Scalar]) -> Tensor:
    """Reduce to truth values. As in PyTorch, an empty `dim` names no axis, and bytes stay bytes."""
    found = x != 0 if dim in ((), []) else along(x, dim, keepdim, f)
    return found.to(x.dtype) if x.dtype is DType.uint8 else found


@op
def any(input: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Test whether any element along `dim` is nonzero."""
    return _test_along(
        input, dim, keepdim, lambda reducer: reducer("sum", lambda x: x.to(BOOL)) > 0
    )


@op
def all(input: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Test whether all elements along `dim` are nonzero."""
    return _test_along(
        input, dim, keepdim, lambda reducer: reducer("sum", lambda x: ~x.to(BOOL)) == 0
    )


def squared_deviations(reducer: Reducer, count: int) -> Scalar:
    """Add up the squares of `count` elements' distances from their mean.

    It is written for any centre. With one that has no gradient, the backward pass has one sum less.
    """
    average = reducer("mean")
    centre = detach(average)
    offset = where(average - centre == 0, average - centre, 0)  # NaN, if the mean has overflowed
    return reducer("sum", lambda value: (value - centre) ** 2) - count * offset**2


def _from_variance(
    x: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    finish: Callable[[Scalar], Scalar],
) -> Tensor:
    """Compute `finish(variance)` along `dim`."""
    require_floats(x, "a variance")
    # PyTorch takes `x.var(False)` to mean `unbiased=False`.
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = int(unbiased is None or unbiased)
    elif unbiased is not None:
        raise ArgumentError("give one of unbiased and correction, not both")
    count = math.prod(x.shape[axis] for axis in axes_of(dim, x.ndim))
    freedom = count - correction

    def spread(reducer: Reducer) -> Scalar:
        return finish(squared_deviations(reducer, count) / (freedom if freedom > 0 else 0))

    return along(x, dim, keepdim, spread)


@op
def var(
    input: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Compute the variance along `dim`, dividing by the count less `correction`, by default 1."""
    return _from_variance(input, dim, unbiased, keepdim, correction, lambda variance: variance)


@op
def std(
    input: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Compute the square root of `var`. Its gradient is zero where all the elements are equal."""
    return _from_variance(
        input, dim, unbiased, keepdim, correction, lambda v: where(v == 0, 0, sqrt(v))
    )


def log_softmax_at(x: Tensor, axis: int, indices: Sequence[Any]) -> Callable[[Scalar], Scalar]:
    """Make the function from a logit to its log-probability among those along `axis`."""
    reducer = reducer_at(x, [axis] if x.ndim else [], indices)
    peak = detach(reducer("max"))
    log_total = log(reducer("sum", lambda logit: exp(logit - peak)))
    return lambda logit: logit - peak - log_total


def _checked_logits(x: Tensor, dim: int, dtype: object, name: str) -> tuple[Tensor, int]:
    x = x if dtype is None else x.to(dtype)
    require_floats(x, name)
    return x, axis_of(dim, x.ndim)


@op(autocast="float32")
def log_softmax(input: TensorLike, dim: int, dtype: object = None) -> Tensor:
    """Compute the logarithm of `softmax`, without overflow."""
    x, axis = _checked_logits(input, dim, dtype, "log_softmax")
    return compute(lambda *i: log_softmax_at(x, axis, i)(x[i]), x.shape) if x.numel() else x.clone()


@op(autocast="float32")
def softmax(input: TensorLike, dim: int, dtype: object = None) -> Tensor:
    """Turn logits into probabilities that add up to 1 along `dim`."""
    x, axis = _checked_logits(input, dim, dtype, "softmax")
    if not x.numel():
        return x.clone()
    wide = x.to(x.dtype.working)
    weights = exp(wide - detach(amax(wide, axis, True)))
    return (weights / sum(weights, axis, True)).to(x.dtype)


@op
def norm(input: TensorLike, p: float | str = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Compute the p-norm of the elements along `dim`. Its gradient at zero is zero."""
    require_floats(input, "a norm")
    if isinstance(p, str) and p != "fro":
        raise ArgumentError(f"p must be a number or 'fro', not {p!r}")
    power = 2.0 if p == "fro" else float(p)
    return along(input, dim, keepdim, lambda reducer: p_norm(reducer, power))


def p_norm(reducer: Reducer, power: float) -> Scalar:
    """Compute the norm of what a reducer runs over."""
    if math.isinf(power):
        return reducer("max" if power > 0 else "min", abs)
    if power in (0, 1):
        return reducer("sum", abs if power else lambda x: (x != 0).to(x.dtype))
    # The slope of a power may be infinite at zero, so its value there is given as a constant.
    at_zero = 0.0 if power > 0 else math.inf
    total = reducer(
        "sum", lambda x: x * x if power == 2 else where(x == 0, at_zero, abs(x) ** power)
    )
    return where(total == at_zero, 0, total ** (1 / power))
