"""Linear algebra, under the names that it has in `torch.linalg`."""

from . import ops as _ops
from .ops import (
    cholesky as cholesky,
    inv as inv,
    matmul as matmul,
    matrix_norm as matrix_norm,
    matrix_power as matrix_power,
    multi_dot as multi_dot,
    slogdet as slogdet,
    solve as solve,
    solve_triangular as solve_triangular,
    vander as vander,
    vecdot as vecdot,
    vector_norm as vector_norm,
)
from .tracing.notation import TensorLike as _TensorLike
from .tracing.tensor import Tensor as _Tensor

norm = _ops.vector_or_matrix_norm


def cross(input: _TensorLike, other: _TensorLike, *, dim: int = -1) -> _Tensor:
    """Take the cross products of the vectors along `dim`."""
    return _ops.cross(input, other, dim)


def diagonal(A: _TensorLike, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> _Tensor:
    """View a diagonal of the last two axes, or of two others, as the last axis."""
    return _ops.diagonal(A, offset, dim1, dim2)


# Type checkers go by `name as name`, and would take an `__all__` that is computed for an empty one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
