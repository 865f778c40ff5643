"""Special functions, under the names that they have in `torch.special`."""

from . import ops as _ops
from .ops import (
    digamma as digamma,
    entr as entr,
    erf as erf,
    erfc as erfc,
    erfcx as erfcx,
    erfinv as erfinv,
    exp2 as exp2,
    expm1 as expm1,
    log1p as log1p,
    log_softmax as log_softmax,
    logit as logit,
    logsumexp as logsumexp,
    ndtr as ndtr,
    ndtri as ndtri,
    round as round,
    sinc as sinc,
    softmax as softmax,
    xlog1py as xlog1py,
    xlogy as xlogy,
)

expit, gammaln, multigammaln, psi = _ops.sigmoid, _ops.lgamma, _ops.mvlgamma, _ops.digamma

# Type checkers go by `name as name`, and would take an `__all__` that is computed for an empty one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
