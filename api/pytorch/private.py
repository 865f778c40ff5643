"""All that the bridge takes from PyTorch under a name that it does not promise to keep.

That is why the `torch` extra admits only the minor release that was tested.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import OPDEFS
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "TorchDispatchMode", "pytree"]

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

EXTENSION = torch._C.__file__  # a library through which all of PyTorch's are found

# Operators

Operator = torch._ops.OperatorBase
Overload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
ASSERTIONS = (torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_async.msg)


def schema_of(target: Any) -> Any:
    """None for what is no operator."""
    return getattr(target, "_schema", None)


def overload_of(custom: Any) -> Any:
    """Of a `CustomOpDef`."""
    return custom._opoverload


def is_composite(operator: Any) -> bool:
    """Whether PyTorch too differentiates it through its parts."""
    return bool(operator._can_decompose())


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = torch._decomp._core_aten_decompositions_post_autograd()
    return table


def python_kernel(operator: Any) -> Callable[..., Any] | None:
    """The function behind a `torch.library.custom_op`."""
    custom = OPDEFS.get(operator._schema.name)
    return (custom._backend_fns.get("cpu") or custom._init_fn) if custom else None


def has_own_gradient(operator: Any) -> bool:
    """For an operator from outside PyTorch: whether a backward was registered."""
    if custom := OPDEFS.get(operator._schema.name):
        return custom._backward_fn is not None
    keys = ("Autograd", "AutogradCPU")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), k) for k in keys)


# Modes. Under `below_autograd`, a dispatch mode sees composite operators whole, after autocast.

below_autograd = torch._C._AutoDispatchBelowAutograd
without_function_modes = torch._C.DisableTorchFunction
function_modes = torch.overrides._get_current_function_mode_stack
without_transformations = torch._C._DisableFuncTorch
is_transforming = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
is_in_old_vmap = torch._C._functorch.is_legacy_batchedtensor
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Whether something is watching the operators that are called."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def is_recorded() -> bool:
    """Whether those calls are to become a graph, which would lack all that goes past the dispatcher."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxies is not None or bool(torch._C._get_tracing_state())


def saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Autograd

has_setup_context = function._is_setup_context_defined


def version_of(x: Any) -> int:
    return int(x._version)


def plain_apply(cls: Any) -> Any:
    """What `Function.apply` calls in the end, once it has dealt with `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, cls)


def intercept_functions(apply: Callable[..., Any]) -> None:
    """No mode sees `Function.apply`, and users bind it early, so this goes where it calls `super`."""
    function._SingleLevelFunction.apply = classmethod(apply)


def is_symbolic_zero(x: Any) -> bool:
    """Whether it is the kind of zeros that has no memory, as forward mode makes."""
    return bool(x._is_zerotensor())


def forward_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: Any) -> list[dict[int, Any]]:
    return [module._backward_pre_hooks, module._backward_hooks]


def has_hooks(x: Any) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


# The ends of the paths at which a module keeps what was registered.
BUFFERS = "._buffers"
REGISTRIES = ("._parameters", BUFFERS, "._modules")

# Symbolic sizes, and Dynamo. To import these takes seconds.


def source_of_size(name: str) -> Any:
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def as_python(expression: Any) -> str:
    """A SymPy expression of sizes, as code that needs `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def traced_with_data(f: Callable[..., Any], *args: Any) -> Any:
    """A graph of the operators that `f` calls on real tensors, whose values it may look at."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(f, pre_dispatch=True, _error_on_data_dependent_ops=False)(*args)


def never_compiled(f: Decorated) -> Decorated:
    """As `torch.compiler.disable`, but it neither imports Dynamo nor adds to the cost of a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(f.__code__, frames._FrameExecStrategy(skip, skip))
    return f


def fake_mode_of(values: Any) -> Any:
    """The one that Dynamo is compiling with."""
    from torch._guards import detect_fake_mode

    return detect_fake_mode(values)


def leaves_sizes_open_unasked() -> bool:
    """Under `dynamic=True`, a symbol is no sign that its size will ever change."""
    return not torch._dynamo.config.assume_static_by_default


def is_checkpoint(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def is_mode_switch(target: Any) -> bool:
    """Whether it is how Dynamo's graphs switch one of the `Modes`, or count a use of a module."""
    autocast = torch.amp.autocast_mode
    switches = torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast
    inference = enter_inference_mode, torch.autograd.grad_mode._exit_inference_mode
    return target in (*switches, *inference, torch._C._log_api_usage_once)


def is_of_transformation(target: Any) -> bool:
    """Whether it is how they enter or leave `torch.func`, or forward mode."""
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    return "_functorch" in name or "dual_level" in name


def is_of_vmap(target: Any) -> bool:
    """Below that transformation, the operators on whole batches tell all."""
    words = "_vmap_", "_batch_dim", "lazy_load_decompositions"
    return is_of_transformation(target) and any(word in target.__name__ for word in words)


def leave_vmaps() -> None:
    while is_transforming():
        torch._C._functorch._vmap_decrement_nesting()
