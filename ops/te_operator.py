"""`from_te`: an operator from TVM's tensor expressions. Only their maker has imported TVM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..base.forks import delaying_forks
from ..dsl.ir.dtypes import DType
from ..tracing.function import Operator, op
from ..tracing.tensor import Tensor, as_tensor
from .te_expressions import Node, Scope, Translator, dtype_of, key_of, kind_of, tensor_key
from .te_stages import stages_for


def from_te(inputs: Any, outputs: Any) -> Operator[Any, ...]:
    """Make an operator, as `op` does, from TVM's placeholders and the tensors computed from them.

    It takes an array for each of `inputs`, and returns a tensor, or a tuple if `outputs` is a list.
    Symbolic sizes are bound by the arguments' shapes. What has no form in index notation, such as
    `te.extern`, raises `ArgumentError`.

    >>> from tvm import te
    >>> x = te.placeholder((te.var("n"),))
    >>> squares = eg.from_te(x, te.compute(x.shape, lambda i: x[i] * x[i]))
    >>> eg.grad(lambda x: squares(x).sum())(eg.tensor([1.0, 3.0]))
    tensor([2., 6.])
    """
    placeholders, results = _listed(inputs, "inputs"), _listed(outputs, "outputs")
    with delaying_forks():
        signature = _Signature(placeholders)
        stages = stages_for(results, {key_of(x.op) for x in placeholders}, signature.sizes)
    keys, is_tuple = list(map(tensor_key, results)), kind_of(outputs) != "Tensor"

    def operator(*arrays: Any) -> Any:
        scope = signature.bound(list(map(as_tensor, arrays)))
        for stage in stages:
            stage(scope)
        tensors = tuple(scope.tensors[key] for key in keys)
        return tensors if is_tuple else tensors[0]

    operator.__name__ = operator.__qualname__ = str(results[0].op.name)
    return op(operator)


def _listed(tensors: Any, role: str) -> list[Node]:
    listed = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    for x in listed:
        if kind_of(x) != "Tensor" or not type(x).__module__.startswith("tvm"):
            kind = f"{type(x).__module__}.{type(x).__name__}"
            raise ArgumentError(f"from_te's {role} must be tensors of tvm.te, not a {kind}")
    if not listed and role == "outputs":
        raise ArgumentError("from_te needs at least one output")
    return listed


class _Signature:
    """Matches a call's arguments to the placeholders."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        self._keys = list(map(tensor_key, placeholders))
        for x, key in zip(placeholders, self._keys, strict=True):
            if kind_of(x.op) != "PlaceholderOp":
                raise ArgumentError(f"from_te's inputs must be placeholders; {x.name} is computed")
            if self._keys.count(key) > 1:
                raise ArgumentError(f"the placeholder {x.name} is among from_te's inputs twice")
        self._names = [str(x.name) for x in placeholders]
        self._dtypes = list(map(dtype_of, placeholders))
        self._texts = [f"({', '.join(map(str, x.shape))})" for x in placeholders]
        self._sources: dict[int, tuple[int, int]] = {}  # each size's first argument and axis
        for k, x in enumerate(placeholders):
            for axis, size in enumerate(x.shape):
                if kind_of(size) == "Var":
                    self._sources.setdefault(key_of(size), (k, axis))
        self.sizes = Translator(self._sources)
        self._shapes = [list(map(self.sizes, x.shape)) for x in placeholders]

    def bound(self, tensors: Sequence[Tensor]) -> Scope:
        if len(tensors) != len(self._keys):
            raise ArgumentError(
                f"this operator takes {len(self._keys)} arrays ({', '.join(self._names)}), "
                f"but got {len(tensors)}"
            )
        shapes = [tuple(map(int, x.shape)) for x in tensors]
        for k, shape in enumerate(shapes):
            if len(shape) != len(self._shapes[k]):
                raise self._mismatch(k, shape, "")
        sizes = {key: shapes[k][axis] for key, (k, axis) in self._sources.items()}
        scope = Scope(sizes, dict(zip(self._keys, tensors, strict=True)), self._types(tensors))
        for k, shape in enumerate(shapes):
            if (wanted := tuple(size(scope) for size in self._shapes[k])) != shape:
                is_symbolic = any(size.variables for size in self._shapes[k])
                raise self._mismatch(k, shape, f", which is {wanted} in this call" * is_symbolic)
        return scope

    def _mismatch(self, k: int, shape: tuple[int, ...], detail: str) -> ShapeError:
        return ShapeError(
            f"the placeholder {self._names[k]} has shape {self._texts[k]}{detail}, "
            f"but its argument has {shape}"
        )

    def _types(self, tensors: Sequence[Tensor]) -> dict[DType, DType]:
        """One float type may stand for another throughout, as `gradcheck` needs."""
        types: dict[DType, DType] = {}
        for name, declared, x in zip(self._names, self._dtypes, tensors, strict=True):
            wanted = declared
            if declared.is_floating_point and x.dtype.is_floating_point:
                wanted = types.setdefault(declared, x.dtype)
            if x.dtype is not wanted and (declared, x.dtype) != (DType.int32, DType.int64):
                reason = f", as an earlier argument for {declared} is" * (wanted is not declared)
                raise DTypeError(f"the argument for {name} must be {wanted}{reason}, not {x.dtype}")
        return types
