"""Runs PyTorch's own samples of its operators, from the installed package, on eingrad."""

import copy
import re
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import eingrad as eg
from eingrad.nn import functional as F

OUTCOMES = ("wrong", "crash", "refused", "agrees")  # an operator ends as the first that it has
UNINITIALISED = re.compile(r"(new_)?empty.*")
# Python's own refusal of a parameter that our function does not have.
NO_SUCH_PARAMETER = re.compile(r"unexpected keyword argument|positional arguments? but")
# The samples of these have their arguments in another order than the function's.
REORDERED = {
    "einsum": lambda operands, equation: eg.einsum(equation, *operands),
    "where": lambda x, condition, y: eg.where(condition, x, y),
    "nn.functional.embedding": lambda w, ids, **kwargs: F.embedding(ids, w, **kwargs),
    "nn.functional.embedding_bag": lambda w, ids, **kwargs: F.embedding_bag(ids, w, **kwargs),
}
NAMESPACES = {
    "": (eg, eg.Tensor),
    "nn.functional": (F,),
    "linalg": (eg.linalg,),
    "special": (eg.special,),
}
SORTS = {"sort": 1, "msort": 1, "topk": 1, "argsort": 0}  # how many results are not positions
TO_INTEGERS = ("byte", "char", "short", "int", "long")


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


OPERATORS = {name_of(info): info for info in database.op_db}


class Call:
    """A sample, as a function of its tensors."""

    def __init__(self, sample):
        kwargs = {k: v for k, v in sample.kwargs.items() if k != "requires_grad"}
        self.leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), kwargs), lambda x: isinstance(x, torch.Size)
        )
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.leaves = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in self.leaves]
        self.tensors = [x.detach() for x in tensors]
        self.differentiated = [k for k, x in enumerate(tensors) if x.requires_grad]
        self.settings = repr(self.arguments(["tensor"] * len(self.tensors)))

    def arguments(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if x is torch.Tensor else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def __call__(self, f, tensors):
        args, kwargs = self.arguments(tensors)
        return f(*args, **kwargs)

    def __repr__(self):
        return str(self.arguments(f"{x.dtype}{list(x.shape)}" for x in self.tensors))


class Module(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, *tensors):
        return self.f(tensors)


def counterpart(info):
    """Our function or method of the same name, if there is one."""
    place, _, name = info.name.rpartition(".")
    if not place and not hasattr(torch, name) and not hasattr(torch.Tensor, name):
        name += "_"  # PyTorch has only the method that works in place
    for found in (getattr(place, name, None) for place in NAMESPACES.get(place, ())):
        if isinstance(found, property):
            return found.fget
        if callable(found):
            return found
    return None


def directly(info):
    f = REORDERED.get(info.name) or counterpart(info)
    # Copies, so that an operator which works in place leaves the gradient's targets alone.
    return f and (lambda call: lambda *tensors: call(f, [x.clone() for x in tensors]))


def by_import(info):
    modules = {}

    def ours(call):
        if call.settings not in modules:
            modules[call.settings] = eg.from_torch(Module(lambda tensors: call(info.op, tensors)))
        return modules[call.settings]

    return ours


@dataclass
class Expected:
    results: list
    settled: int  # after so many, the results are arbitrary, but for their shapes and dtypes
    tolerance: float
    smooth: list = field(default_factory=list)  # the positions of the results that have gradients
    cotangents: list = field(default_factory=list)
    targets: list = field(default_factory=list)  # the positions of the tensors that get them
    slopes: list = field(default_factory=list)


def tolerance_of(tensors):
    """By the coarsest of them."""
    return max([1e-4, *(8 * torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point())])


def expected_of(info, call, cotangents=None):
    differentiated = call.differentiated
    # Our tensors have no strides to speak of, so PyTorch gets plain copies too.
    inputs = [x.clone(memory_format=torch.contiguous_format) for x in call.tensors]
    for k in differentiated:
        inputs[k].requires_grad_()
    state = torch.get_rng_state()
    results = pytree.tree_leaves(call(info.op, inputs))
    if any(y is NotImplemented for y in results):
        raise TypeError("a reflected method was called on a number")
    has_drawn = not torch.equal(state, torch.get_rng_state())
    is_arbitrary = has_drawn or bool(UNINITIALISED.fullmatch(info.name))
    expected = Expected(results, 0 if is_arbitrary else len(results), tolerance_of(inputs))
    smooth = [k for k, y in enumerate(results) if getattr(y, "requires_grad", False)]
    is_unstable = info.name in SORTS and not call.arguments(inputs)[1].get("stable")
    if is_unstable and inputs[0].unique().numel() < inputs[0].numel():
        expected.settled = SORTS[info.name]  # the order of equal elements is unspecified
    elif smooth and differentiated:
        expected.smooth, expected.targets = smooth, differentiated
        cotangents = cotangents or [torch.randn(results[k].shape) for k in smooth]
        expected.cotangents = [
            dy.to(results[k].dtype) for k, dy in zip(smooth, cotangents, strict=True)
        ]
        expected.slopes = torch.autograd.grad(
            [results[k] for k in smooth],
            [inputs[k] for k in differentiated],
            expected.cotangents,
            materialize_grads=True,
        )
    return expected


def scale_of(wanted):
    """Sums lose digits in proportion to their terms, for which the median element stands."""
    sizes = wanted.abs().nan_to_num(0, 0)
    return sizes + max(sizes.median().item() if sizes.numel() else 0, 1)


def rounding_of(info, call, expected):
    """How far PyTorch is from its own float64 results, on the same scale as the tolerance."""
    wide = copy.copy(call)
    wide.tensors = [x.double() if x.is_floating_point() else x for x in call.tensors]
    exact = expected_of(info, wide, expected.cotangents)
    pairs = zip((*expected.results, *expected.slopes), (*exact.results, *exact.slopes), strict=True)
    errors = [(a - b).abs() / scale_of(b) for a, b in pairs if a.is_floating_point() and a.numel()]
    return max((error.nan_to_num(0, 0).max().item() for error in errors), default=0)


def compare(actual, wanted, what, tolerance, undefined):
    if not isinstance(wanted, torch.Tensor):
        assert actual == wanted, f"{what} is {actual}, not {wanted}"
        return
    actual, wanted = torch.from_dlpack(eg.tensor(actual)), wanted.detach().to_dense()
    assert actual.dtype == wanted.dtype, f"{what} is {actual.dtype}, not {wanted.dtype}"
    agrees = (actual == wanted) | undefined
    if wanted.is_floating_point():
        margin = max(tolerance, tolerance_of([wanted])) * scale_of(wanted)
        agrees |= ((actual - wanted).abs() <= margin) | (actual.isnan() & wanted.isnan())
    assert agrees.all(), (
        f"{what} has {actual[~agrees][:3].tolist()} for {wanted[~agrees][:3].tolist()} "
        f"at {(~agrees).nonzero()[:3].tolist()}, and {int((~agrees).sum())} such in all"
    )


def check(ours, info, call, expected):
    shapes = [getattr(y, "shape", "no tensor") for y in expected.results]

    def both(tensors, cotangents):
        results = pytree.tree_leaves(ours(*tensors))
        found = [getattr(y, "shape", "no tensor") for y in results]
        assert found == shapes, f"the results have shapes {found}, not {shapes}"
        ys, xs = [results[k] for k in expected.smooth], [tensors[k] for k in expected.targets]
        return results, eg.gradients(ys, xs, cotangents) if ys else []

    def compare_all(tolerance):
        for k, (actual, wanted) in enumerate(zip(results, expected.results, strict=True)):
            compare(actual, wanted, f"result {k}", tolerance, k >= expected.settled)
        for k, actual, wanted in zip(expected.targets, slopes, expected.slopes, strict=True):
            # At a NaN, even PyTorch's vector loops and their tails disagree.
            undefined = wanted.to_dense().isnan() | call.tensors[k].isnan() | (not expected.settled)
            compare(actual, wanted, f"gradient {k}", tolerance, undefined)

    results, slopes = eg.jit(both)(list(map(eg.tensor, call.tensors)), expected.cotangents)
    try:
        compare_all(expected.tolerance)
    except AssertionError:  # where digits cancel, we may be about as far off as PyTorch is
        compare_all(max(expected.tolerance, min(4 * rounding_of(info, call, expected), 1e-2)))


def outcome_of(info, route, call):
    """And what went wrong. None if PyTorch itself cannot run the sample."""
    if any(x.layout != torch.strided for x in call.tensors):
        return None, ""
    try:
        expected = expected_of(info, call)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None, ""
    try:
        check(route(call), info, call, expected)
    except eg.Error as error:
        return "refused", f"{call}: {error.message}"
    except AssertionError as error:
        return "wrong", f"{call}: {error}"
    except Exception as error:
        is_refusal = isinstance(error, TypeError) and NO_SUCH_PARAMETER.search(str(error))
        return "refused" if is_refusal else "crash", f"{call}: {error!r}"
    return "agrees", ""


def calls_of(info, dtype, most, values):
    """Its reference inputs, which include its sample inputs; at most so many, evenly spread.

    With `values`, its sample inputs, in which each float to differentiate becomes one of those.
    """
    torch.manual_seed(0)
    is_smooth = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    generate = info.sample_inputs if values else info.reference_inputs
    try:
        calls = list(map(Call, generate("cpu", dtype, requires_grad=is_smooth)))
    except ValueError:  # it mixes dtypes, and would have the integers differentiated
        calls = list(map(Call, generate("cpu", dtype)))
        for call in calls:
            call.differentiated = [k for k, x in enumerate(call.tensors) if x.is_floating_point()]
    count = min(most or len(calls), len(calls))
    for call in (calls[(2 * k + 1) * len(calls) // (2 * count)] for k in range(count)):
        for k in call.differentiated if values else ():
            x = call.tensors[k]
            call.tensors[k] = torch.tensor(values, dtype=x.dtype)[
                torch.randint(len(values), x.shape)
            ]
        if info.name in TO_INTEGERS and dtype.is_floating_point:
            # C++ leaves it undefined what a float becomes in a type that cannot hold it.
            limits = torch.iinfo(info.op(torch.zeros(())).dtype)
            call.tensors = [x.where((x > limits.min) & (x < limits.max), 0) for x in call.tensors]
        yield call


def survey(info, make_route, dtype, most=None, compiled=False, values=()):
    """How many samples have each outcome, and what went wrong in each of them."""
    counts, notes, route = Counter(), [], make_route(info)
    is_for_gpus = info.name.startswith("jiterator")
    if route is None or is_for_gpus or dtype not in info.supported_dtypes("cpu"):
        return counts, notes
    with (
        warnings.catch_warnings(action="ignore"),
        # Without it, the generator's state shows which samples are random.
        mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k)),
        nullcontext() if compiled else eg.interpreted(),
    ):
        for call in calls_of(info, dtype, most, values):
            outcome, note = outcome_of(info, route, call)
            counts[outcome] += 1
            notes += [(outcome, note)] * bool(note)
    return counts, notes


def verdict(counts):
    return next((outcome for outcome in OUTCOMES if counts[outcome]), "absent")
