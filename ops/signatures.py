"""What type checkers and editors see of the operators that have more than one form.

Each protocol is what a decorator returns. It gets its parameters from the decorated function, so
that no signature is written twice. `__get__` gives the form that is a method of `Tensor`.
"""

# The first form that fits is the one that runs, so they may overlap.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, Protocol, TypeAlias, overload

from ..dsl.capture import ShapeHint
from ..dsl.scalar import Scalar
from ..tracing.notation import Lambda
from ..tracing.tensor import Shaped, Tensor
from .axes import Dims

Params = ParamSpec("Params")

# A parameter of an elementwise function. Inside, it is an element or a number. Callers may also
# pass a tensor or an array, which the `Any` lets through.
Operand: TypeAlias = Scalar | Any


class Extremes(NamedTuple):
    """What `max`, `min`, `sort` and `topk` find along an axis: elements, and their positions."""

    values: Tensor
    indices: Tensor


class Elementwise(Protocol[Params]):
    """Gives an element if an operand is one, and otherwise a tensor. `Params` follow the first."""

    __name__: str

    @overload
    def __call__(self, input: Tensor, *args: Params.args, **kwargs: Params.kwargs) -> Tensor: ...
    @overload
    def __call__(self, input: Scalar, *args: Params.args, **kwargs: Params.kwargs) -> Scalar: ...
    @overload
    def __call__(self, a: object, b: Scalar, /, *args: object, **kwargs: object) -> Scalar: ...
    @overload
    def __call__(self, a: object, b: object, c: Scalar, /) -> Scalar: ...
    @overload
    def __call__(self, input: object, *args: Params.args, **kwargs: Params.kwargs) -> Tensor: ...
    @overload
    def __call__(self, *args: object, out: Tensor | None, **kwargs: object) -> Tensor: ...
    @overload
    def __call__(self, *args: object, inplace: bool, **kwargs: object) -> Tensor: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[Params, Tensor]: ...


class Reduction(Protocol[Params]):
    """Reduces a tensor along axes, or a function over its indices. `Params` follow the tensor."""

    @overload
    def __call__(self, input: Shaped, *args: Params.args, **kwargs: Params.kwargs) -> Tensor: ...
    @overload
    def __call__(
        self, input: Lambda, shape: ShapeHint = None, where: Lambda | None = None
    ) -> Scalar: ...
    @overload
    def __call__(self, input: Shaped, *, axis: Dims = None, keepdims: bool = False) -> Tensor: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[Params, Tensor]: ...


class MaxPool(Protocol[Params]):
    """Gives a tensor, and with `return_indices=True` the positions of the maxima too."""

    @overload
    def __call__(
        self, *args: object, return_indices: Literal[True], **kwargs: object
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Tensor: ...
