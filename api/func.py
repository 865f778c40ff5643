"""Transformations of functions, as in `torch.func`. They nest, and reach any operator."""

from .nn.substitution import (
    functional_call as functional_call,
    stack_module_state as stack_module_state,
)
from .tracing.func.derivatives import (
    grad as grad,
    grad_and_value as grad_and_value,
    jvp as jvp,
    vjp as vjp,
)
from .tracing.func.jacobians import hessian as hessian, jacfwd as jacfwd, jacrev as jacrev
from .tracing.func.mapping import vmap as vmap

globals()["__all__"] = [name for name, value in globals().items() if callable(value)]
