"""Functions of floats as branch-free arithmetic, which vectorises where libm's calls do not.

Each is within a few ulp over the whole range, and right for infinities, NaN and subnormals. None
relies on a multiply-add being fused, as it is not on the oldest processors.
"""

from collections.abc import Callable

from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from .angles import atan2, cos, sin
from .exponentials import erf, exp, expm1, log, log1p, sigmoid, tanh
from .powers import pow

FUNCTIONS: dict[Op, Callable[..., Expr]] = {
    Op(function.__name__): function
    for function in (exp, expm1, sigmoid, tanh, erf, log, log1p, sin, cos, atan2, pow)
}
