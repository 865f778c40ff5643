"""Small programs that between them reach every schedule family, mostly at sizes that no tile divides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import ops
from ..nn import functional as F
from ..tracing.notation import compute
from ..tracing.scan import scan
from ..tracing.tensor import Tensor


class Case(NamedTuple):
    """`f` takes random floats of these shapes. It is checked with its gradients, in each of the types."""

    name: str
    f: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtypes: tuple[str, ...] = ("float32", "bfloat16")


def _ids(count: int, classes: int, like: Tensor) -> Tensor:
    return ops.arange(count, device=like.device) ** 2 % classes


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _documents(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    ids = ops.arange(q.shape[-2], device=q.device) // 150
    return F.scaled_dot_product_attention(q, k, v, ids[:, None] == ids)


def _experts(x: Tensor, w: Tensor) -> Tensor:
    chosen = _ids(len(x), len(w), x)
    return compute(lambda t, o: ops.sum(lambda d: x[t, d] * w[chosen[t], o, d]))


def _max_plus(a: Tensor, b: Tensor) -> Tensor:
    return compute(lambda i, j: ops.max(lambda k: a[i, k] + b[k, j]))


def _linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    def step(state: Tensor, token: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        q, k, v = token
        state = 0.9 * state + k[..., None] * v[:, None]
        return state, ops.einsum("hi,hij->hj", q, state)

    start = ops.zeros(*k.shape[1:], v.shape[-1], device=q.device)
    outputs: Tensor = scan(step, start, (q, k, v))[1]
    return outputs.to(q.dtype)


def _recurrence(x: Tensor, w: Tensor) -> Tensor:
    last: Tensor = scan(lambda h, own: ((own + h @ w / 8).tanh(), None), x[0], x)[0]
    return last


_FLOAT32 = ("float32",)
CASES = [
    Case("arithmetic", lambda x, y: F.gelu(x) * y.sigmoid(), [(301, 77), (77,)]),
    Case("transposes", lambda x, y: x.permute(2, 0, 1) * y, [(3, 37, 70), (70, 3, 37)], _FLOAT32),
    Case("no elements", lambda x: x.exp(), [(0, 5)], _FLOAT32),
    Case("long sums", lambda x: x.sum(0) + x.square().mean(), [(9000, 24)]),
    Case("layer norm", lambda x, w, b: F.layer_norm(x, (96,), w, b), [(4500, 96), (96,), (96,)]),
    Case("linear", F.linear, [(300, 256), (264, 256), (264,)], ("float32", "bfloat16", "float16")),
    Case("odd product", lambda a, b: (a @ b).tanh(), [(3, 47, 130), (3, 130, 77)]),
    Case("padded product", ops.matmul, [(512, 512), (512, 515)], ("bfloat16",)),
    Case("batched product", ops.matmul, [(4, 160, 168), (4, 168, 160)], ("float32", "float64")),
    Case("small product", ops.matmul, [(70, 200), (200, 72)], ("bfloat16", "float64")),
    Case("deep product", ops.matmul, [(9, 4001), (4001, 7)], _FLOAT32),
    Case("max-plus", _max_plus, [(45, 100), (100, 37)], _FLOAT32),
    Case("convolution", lambda x, w: F.conv2d(x, w, padding=1), [(2, 20, 9, 10), (17, 20, 3, 3)]),
    Case("short attention", _attention, [(3, 139, 20)] * 3),
    Case("long attention", _attention, [(4, 530, 16)] * 3),
    Case("documents", _documents, [(4, 530, 16)] * 3, ("bfloat16",)),
    Case("experts", _experts, [(290, 40), (5, 48, 40)]),
    Case(
        "embedding", lambda table: F.embedding(_ids(400, 11, table), table), [(11, 300)], _FLOAT32
    ),
    Case("sort", lambda x: x.sort().values, [(3, 700)], _FLOAT32),
    Case("linear attention", _linear_attention, [(48, 2, 32)] * 3),
    Case("recurrence", _recurrence, [(9, 5, 40), (40, 40)], _FLOAT32),
]
