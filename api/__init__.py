"""eingrad: write an operator once, in index notation; its gradient and its kernels are derived."""

import math as _math

from . import _platform as _platform  # isort: skip  (first, as the rest would fail obscurely)
from . import _interrupts as _interrupts  # isort: skip  (before the slow imports)
from .ops import methods as _methods  # noqa: F401  # isort: skip  (it gives `Tensor` its methods)
from . import (
    _einops as _einops,
    amp as amp,
    autograd as autograd,
    cuda as cuda,
    func as func,
    linalg as linalg,
    nn as nn,
    optim as optim,
    special as special,
)
from .base.device_names import device as device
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
    acos as acos,
    acosh as acosh,
    add as add,
    addbmm as addbmm,
    addcdiv as addcdiv,
    addcmul as addcmul,
    addmm as addmm,
    addmv as addmv,
    addr as addr,
    all as all,
    allclose as allclose,
    amax as amax,
    amin as amin,
    aminmax as aminmax,
    any as any,
    arange as arange,
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    argwhere as argwhere,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    atleast_1d as atleast_1d,
    atleast_2d as atleast_2d,
    atleast_3d as atleast_3d,
    baddbmm as baddbmm,
    bernoulli as bernoulli,
    bincount as bincount,
    bitwise_and as bitwise_and,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    block_diag as block_diag,
    bmm as bmm,
    broadcast_shapes as broadcast_shapes,
    broadcast_tensors as broadcast_tensors,
    broadcast_to as broadcast_to,
    bucketize as bucketize,
    cartesian_prod as cartesian_prod,
    cat as cat,
    cdist as cdist,
    ceil as ceil,
    cholesky as cholesky,
    chunk as chunk,
    clamp as clamp,
    clamp_max as clamp_max,
    clamp_min as clamp_min,
    clone as clone,
    column_stack as column_stack,
    copysign as copysign,
    corrcoef as corrcoef,
    cos as cos,
    cosh as cosh,
    cosine_similarity as cosine_similarity,
    count_nonzero as count_nonzero,
    cov as cov,
    cross as cross,
    cummax as cummax,
    cummin as cummin,
    cumprod as cumprod,
    cumsum as cumsum,
    cumulative_trapezoid as cumulative_trapezoid,
    deg2rad as deg2rad,
    detach as detach,
    diag as diag,
    diag_embed as diag_embed,
    diagflat as diagflat,
    diagonal as diagonal,
    diagonal_scatter as diagonal_scatter,
    diff as diff,
    digamma as digamma,
    dilate as dilate,
    dist as dist,
    div as div,
    dot as dot,
    dsplit as dsplit,
    dstack as dstack,
    einsum as einsum,
    empty as empty,
    empty_like as empty_like,
    eq as eq,
    equal as equal,
    erf as erf,
    erfc as erfc,
    erfinv as erfinv,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    eye as eye,
    flatten as flatten,
    flip as flip,
    fliplr as fliplr,
    flipud as flipud,
    float_power as float_power,
    floor as floor,
    floor_divide as floor_divide,
    fmax as fmax,
    fmin as fmin,
    fmod as fmod,
    frac as frac,
    from_numpy as from_numpy,
    full as full,
    full_like as full_like,
    gather as gather,
    ge as ge,
    gt as gt,
    heaviside as heaviside,
    histc as histc,
    hsplit as hsplit,
    hstack as hstack,
    hypot as hypot,
    index_add as index_add,
    index_copy as index_copy,
    index_fill as index_fill,
    index_put as index_put,
    index_reduce as index_reduce,
    index_select as index_select,
    inner as inner,
    is_tensor as is_tensor,
    isclose as isclose,
    isfinite as isfinite,
    isin as isin,
    isinf as isinf,
    isnan as isnan,
    isneginf as isneginf,
    isposinf as isposinf,
    kron as kron,
    le as le,
    lerp as lerp,
    lgamma as lgamma,
    linspace as linspace,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    log_softmax as log_softmax,
    logaddexp as logaddexp,
    logaddexp2 as logaddexp2,
    logcumsumexp as logcumsumexp,
    logdet as logdet,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    logit as logit,
    logspace as logspace,
    logsumexp as logsumexp,
    lt as lt,
    masked_fill as masked_fill,
    masked_scatter as masked_scatter,
    masked_select as masked_select,
    matmul as matmul,
    matrix_power as matrix_power,
    max as max,
    maximum as maximum,
    mean as mean,
    median as median,
    meshgrid as meshgrid,
    min as min,
    minimum as minimum,
    mm as mm,
    movedim as movedim,
    msort as msort,
    mul as mul,
    multinomial as multinomial,
    mv as mv,
    mvlgamma as mvlgamma,
    nan_to_num as nan_to_num,
    nanmean as nanmean,
    nanmedian as nanmedian,
    nanquantile as nanquantile,
    nansum as nansum,
    narrow as narrow,
    ne as ne,
    neg as neg,
    nonzero as nonzero,
    nonzero_static as nonzero_static,
    norm as norm,
    normal as normal,
    ones as ones,
    ones_like as ones_like,
    outer as outer,
    pairwise_distance as pairwise_distance,
    pdist as pdist,
    permute as permute,
    pow as pow,
    prod as prod,
    put as put,
    quantile as quantile,
    rad2deg as rad2deg,
    rand as rand,
    rand_like as rand_like,
    randint as randint,
    randint_like as randint_like,
    randn as randn,
    randn_like as randn_like,
    randperm as randperm,
    ravel as ravel,
    reciprocal as reciprocal,
    relu as relu,
    remainder as remainder,
    renorm as renorm,
    repeat as repeat,
    repeat_interleave as repeat_interleave,
    reshape as reshape,
    roll as roll,
    rot90 as rot90,
    round as round,
    rsqrt as rsqrt,
    rsub as rsub,
    scalar_tensor as scalar_tensor,
    scatter as scatter,
    scatter_add as scatter_add,
    scatter_reduce as scatter_reduce,
    searchsorted as searchsorted,
    select as select,
    select_scatter as select_scatter,
    sigmoid as sigmoid,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinc as sinc,
    sinh as sinh,
    slice_scatter as slice_scatter,
    slogdet as slogdet,
    softmax as softmax,
    sort as sort,
    split as split,
    split_with_sizes as split_with_sizes,
    sqrt as sqrt,
    square as square,
    squeeze as squeeze,
    stack as stack,
    std as std,
    std_mean as std_mean,
    sub as sub,
    sum as sum,
    t as t,
    take as take,
    take_along_dim as take_along_dim,
    tan as tan,
    tanh as tanh,
    tensor_split as tensor_split,
    tensordot as tensordot,
    tile as tile,
    topk as topk,
    trace as trace,
    transpose as transpose,
    trapezoid as trapezoid,
    tril as tril,
    tril_indices as tril_indices,
    triu as triu,
    triu_indices as triu_indices,
    true_divide as true_divide,
    trunc as trunc,
    unbind as unbind,
    unflatten as unflatten,
    unique as unique,
    unique_consecutive as unique_consecutive,
    unravel_index as unravel_index,
    unsqueeze as unsqueeze,
    var as var,
    var_mean as var_mean,
    vdot as vdot,
    vsplit as vsplit,
    vstack as vstack,
    where as where,
    xlogy as xlogy,
    zeros as zeros,
    zeros_like as zeros_like,
)
from .ops.limits import finfo as finfo, iinfo as iinfo
from .ops.pointwise import elementwise as elementwise
from .ops.te_operator import from_te as from_te
from .pytorch import (
    backend_report as backend_report,
    from_torch as from_torch,
    to_torch as to_torch,
)
from .schedules.pinning import Schedule as Schedule
from .schedules.records import export_tuning as export_tuning, import_tuning as import_tuning
from .tools.explain import explain as explain
from .tools.gradcheck import gradcheck as gradcheck
from .tools.profile import profile as profile
from .tools.tuning import tune as tune
from .tracing import child_streams as _child_streams  # noqa: F401
from .tracing.autocast import autocast as autocast
from .tracing.calls.family import exact_shapes as exact_shapes
from .tracing.calls.recompiles import RecompileWarning as RecompileWarning
from .tracing.checks import require as require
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

__version__ = "0.2.0"

bool, uint8, int8, int16 = DType.bool, DType.uint8, DType.int8, DType.int16
int32, int64, long = DType.int32, DType.int64, DType.int64
float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64
short, int, half, float, double = int16, int32, float16, float32, float64
dtype = DType
e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi

# PyTorch's other names for the same functions.
clip = clamp
concat = cat
concatenate = cat
swapaxes = transpose
moveaxis = movedim
absolute = abs
negative = neg
multiply = mul
divide = div
subtract = sub
arcsin = asin
arccos = acos
arctan = atan
arctan2 = atan2
arcsinh = asinh
arccosh = acosh
arctanh = atanh
sgn = sign
trapz = trapezoid
inverse = linalg.inv

# `name as name` above tells type checkers that a name is public. They would take an `__all__` that
# is computed for an empty one, so it is set where they do not look.
# `int` and `float` stay out, so that `from eingrad import *` leaves Python's own alone.
globals()["__all__"] = ["amp", "autograd", "cuda", "func", "linalg", "nn", "optim", "special"] + [
    name
    for name, value in globals().items()
    if (callable(value) or isinstance(value, DType)) and name not in ("int", "float")
]
