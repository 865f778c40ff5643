"""Evaluates stages with NumPy, as literally as it can. Compiled kernels are tested against it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from . import primitives
from .algebra import all_of, conjuncts
from .expr import Expr, in_order, reads, walk
from .operations import Op, Reducer
from .primitives import Array
from .values import Custom, Part, Scan, Scatter, Stage, Value, identity_of, topological

_MOST_COUNTED_POINTS = 1 << 24
_COMBINE = {
    Reducer.SUM: np.add,
    Reducer.PROD: np.multiply,
    Reducer.MAX: np.maximum,
    Reducer.MIN: np.minimum,
    Reducer.LOGSUMEXP: np.logaddexp,
}


def interpret(outputs: Sequence[Value], inputs: Mapping[Value, Array]) -> list[Array]:
    """The arrays that `outputs` hold, given those of the inputs."""
    known = dict(inputs)
    bundles: dict[Value, list[Array]] = {}
    for value in topological(outputs, stop=inputs.__contains__):
        if value in known:
            continue
        with np.errstate(all="ignore"):
            match value:
                case Stage():
                    known[value] = _stage(value, known)
                case Scatter():
                    known[value] = _scatter(value, known)
                case Scan():
                    bundles[value] = _scan(value, [known[v] for v in value.inputs])
                case Custom():
                    bundles[value] = [known[v] for v in value.results]
                case Part():
                    known[value] = bundles[value.bundle][value.position]
    return [known[value] for value in outputs]


def evaluate(
    roots: Sequence[Expr], variables: Sequence[Expr], tensors: Mapping[Value, Array]
) -> list[Array]:
    """Each root at every point of the variables, which become the axes of the results."""
    shape = tuple(var.extent for var in variables)
    grids = np.indices(shape, dtype=np.int64, sparse=True)
    done = {var: grid for var, grid in zip(variables, grids, strict=True) if var.op is Op.VAR}
    for node in walk(*roots):
        args = [done[arg] for arg in node.args]
        if node.op is Op.CONST:
            done[node] = np.asarray(node.value, node.dtype.numpy)
        elif node.op is Op.LINEAR:
            terms = (np.multiply(c, arg) for c, arg in zip(node.value[0], args, strict=True))
            done[node] = np.asarray(sum(terms, np.asarray(node.value[1])))
        elif node.op is Op.READ:
            done[node] = _read(tensors[node.value], args)
        elif node.op is not Op.VAR:
            done[node] = primitives.evaluate(node.op, args, node.dtype)
    return [np.broadcast_to(done[root], shape) for root in roots]


def density(condition: Expr) -> float:
    """The share of points at which a condition holds; what depends on data counts as holding."""
    static = all_of(term for term in conjuncts(condition) if not reads(term))
    variables = in_order(static.free)
    if not 0 < math.prod(var.extent for var in variables) <= _MOST_COUNTED_POINTS:
        return 1.0
    return float(evaluate([static], variables, {})[0].mean())


def _in_bounds(indices: Sequence[Array], shape: Sequence[int]) -> Array:
    valid = np.asarray(True)
    for index, size in zip(indices, shape, strict=True):
        valid = valid & (index >= 0) & (index < size)
    return valid


def _read(tensor: Array, indices: Sequence[Array]) -> Array:
    clipped = tuple(np.clip(i, 0, size - 1) for i, size in zip(indices, tensor.shape, strict=True))
    return np.where(_in_bounds(indices, tensor.shape), tensor[clipped], np.zeros((), tensor.dtype))


def _stage(stage: Stage, known: Mapping[Value, Array]) -> Array:
    body, where = evaluate((stage.body, stage.where), stage.variables, known)
    if not stage.reducer:
        return body.copy()
    identity = identity_of(stage.reducer, stage.dtype).value
    wide = np.dtype(np.float64) if stage.dtype.is_floating_point else body.dtype
    terms = np.where(where, body.astype(wide), np.asarray(identity, wide))
    total = _COMBINE[stage.reducer].reduce(terms.reshape(*stage.shape, -1), axis=-1)
    return np.asarray(total).astype(stage.dtype.numpy)


def _scatter(scatter: Scatter, known: Mapping[Value, Array]) -> Array:
    body, where, *indices = evaluate(scatter.expressions, scatter.variables, known)
    valid = where & _in_bounds(indices, scatter.shape)
    result = known[scatter.base].copy()
    position = np.zeros(body.shape, np.int64)
    for index, size in zip(indices, scatter.shape, strict=True):
        position = np.asarray(position * size + index)
    _COMBINE[scatter.reducer].at(result.reshape(-1), position[valid], body[valid])
    return result


def _scan(scan: Scan, inputs: list[Array]) -> list[Array]:
    whole_from = scan.carries + scan.sequences
    carries, sequences = inputs[: scan.carries], inputs[scan.carries : whole_from]
    stacks = [np.empty(shape, dtype.numpy) for shape, dtype in scan.layouts[scan.carries :]]
    for step in range(scan.length)[:: -1 if scan.reverse else 1]:
        arguments = [
            *carries,
            *(sequence[step, ...] for sequence in sequences),
            *inputs[whole_from:],
        ]
        results = interpret(scan.results, dict(zip(scan.params, arguments, strict=True)))
        carries = results[: scan.carries]
        for stack, result in zip(stacks, results[scan.carries :], strict=True):
            stack[step] = result
    return [*carries, *stacks]
