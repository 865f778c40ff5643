"""eingrad: write an operator once, in index notation; its gradient and its kernels are derived."""

from . import _platform as _platform  # isort: skip  (first, as the rest would fail obscurely)
from . import _interrupts as _interrupts  # isort: skip  (before the slow imports)
from .ops import methods as _methods  # noqa: F401  # isort: skip  (it gives `Tensor` its methods)
from . import amp as amp, autograd as autograd, cuda as cuda, func as func, nn as nn, optim as optim
from .base.errors import (
    ArgumentError as ArgumentError,
    BoundsError as BoundsError,
    DeviceError as DeviceError,
    DivisionError as DivisionError,
    DTypeError as DTypeError,
    Error as Error,
    FileError as FileError,
    GradientError as GradientError,
    MissingExtraError as MissingExtraError,
    NotFiniteError as NotFiniteError,
    OutOfMemoryError as OutOfMemoryError,
    ShapeError as ShapeError,
    TraceError as TraceError,
)
from .codegen.cache import compile_progress as compile_progress
from .dsl.ir.dtypes import DType as DType
from .graph.drawing import draw as draw
from .nn.checkpoint import load_checkpoint as load_checkpoint, save_checkpoint as save_checkpoint
from .nn.distributed import World as World
from .ops import (
    abs as abs,
    add as add,
    addmm as addmm,
    all as all,
    amax as amax,
    amin as amin,
    any as any,
    arange as arange,
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    atan2 as atan2,
    baddbmm as baddbmm,
    bitwise_and as bitwise_and,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    bmm as bmm,
    cat as cat,
    ceil as ceil,
    chunk as chunk,
    clamp as clamp,
    clone as clone,
    cos as cos,
    cumprod as cumprod,
    cumsum as cumsum,
    detach as detach,
    dilate as dilate,
    div as div,
    dot as dot,
    einsum as einsum,
    eq as eq,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    eye as eye,
    flatten as flatten,
    flip as flip,
    floor as floor,
    floor_divide as floor_divide,
    full as full,
    full_like as full_like,
    gather as gather,
    ge as ge,
    gt as gt,
    index_select as index_select,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    le as le,
    lerp as lerp,
    linspace as linspace,
    log as log,
    log1p as log1p,
    log_softmax as log_softmax,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    logsumexp as logsumexp,
    lt as lt,
    masked_fill as masked_fill,
    matmul as matmul,
    max as max,
    maximum as maximum,
    mean as mean,
    min as min,
    minimum as minimum,
    mm as mm,
    mul as mul,
    narrow as narrow,
    ne as ne,
    neg as neg,
    norm as norm,
    ones as ones,
    ones_like as ones_like,
    outer as outer,
    permute as permute,
    pow as pow,
    prod as prod,
    rand as rand,
    rand_like as rand_like,
    randint as randint,
    randn as randn,
    randn_like as randn_like,
    reciprocal as reciprocal,
    relu as relu,
    remainder as remainder,
    repeat as repeat,
    repeat_interleave as repeat_interleave,
    reshape as reshape,
    roll as roll,
    round as round,
    rsqrt as rsqrt,
    rsub as rsub,
    scatter as scatter,
    scatter_add as scatter_add,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    softmax as softmax,
    sort as sort,
    split as split,
    sqrt as sqrt,
    square as square,
    squeeze as squeeze,
    stack as stack,
    std as std,
    sub as sub,
    sum as sum,
    t as t,
    tanh as tanh,
    tile as tile,
    topk as topk,
    transpose as transpose,
    tril as tril,
    triu as triu,
    trunc as trunc,
    unbind as unbind,
    unflatten as unflatten,
    unsqueeze as unsqueeze,
    var as var,
    where as where,
    zeros as zeros,
    zeros_like as zeros_like,
)
from .ops.pointwise import elementwise as elementwise
from .pytorch import from_torch as from_torch, to_torch as to_torch
from .schedules.records import export_tuning as export_tuning, import_tuning as import_tuning
from .tools.explain import explain as explain
from .tools.gradcheck import gradcheck as gradcheck
from .tools.profile import profile as profile
from .tools.tuning import tune as tune
from .tracing import child_streams as _child_streams  # noqa: F401
from .tracing.autocast import autocast as autocast
from .tracing.calls.family import exact_shapes as exact_shapes
from .tracing.calls.recompiles import RecompileWarning as RecompileWarning
from .tracing.differentiate import (
    grad as grad,
    gradients as gradients,
    value_and_grad as value_and_grad,
    vjp as vjp,
)
from .tracing.floats import runtime_float as runtime_float
from .tracing.function import jit as jit, op as op
from .tracing.grad_mode import (
    enable_grad as enable_grad,
    inference_mode as inference_mode,
    is_grad_enabled as is_grad_enabled,
    no_grad as no_grad,
    set_grad_enabled as set_grad_enabled,
)
from .tracing.notation import compute as compute, reindex as reindex, scatter_max as scatter_max
from .tracing.printing import print as print
from .tracing.program import Program as Program
from .tracing.random import Generator as Generator, manual_seed as manual_seed
from .tracing.recomputation import checkpoint as checkpoint
from .tracing.running.nan import detect_nan as detect_nan
from .tracing.running.runner import interpreted as interpreted
from .tracing.saving import load as load
from .tracing.scan import scan as scan
from .tracing.sizes import capacity as capacity
from .tracing.tensor import (
    Tensor as Tensor,
    as_tensor as as_tensor,
    from_dlpack as from_dlpack,
    portable as portable,
    tensor as tensor,
)
from .tracing.trace import untraced as untraced

__version__ = "0.1.0"

bool, uint8, int8, int16 = DType.bool, DType.uint8, DType.int8, DType.int16
int32, int64, long = DType.int32, DType.int64, DType.int64
float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64

# `name as name` above tells type checkers that a name is public. They would take an `__all__` that
# is computed for an empty one, so it is set where they do not look.
globals()["__all__"] = ["amp", "autograd", "cuda", "func", "nn", "optim"] + [
    name for name, value in globals().items() if callable(value) or isinstance(value, DType)
]
