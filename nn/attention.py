"""Multi-head attention, positional encodings, and the cache that generation keeps."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..dsl.ir.dtypes import BOOL
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.calls.family import is_exact
from ..tracing.function import op
from ..tracing.notation import compute
from ..tracing.tensor import Tensor, as_tensor, portable
from ..tracing.trace import untraced
from ..tracing.trees import leaves_of
from ..tracing.watched import Watched
from . import init
from .layers import Linear, parameter
from .module import Module


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape (..., position, features) to (..., head, position, features per head)."""
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(-3, -2)


def join_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    return x.transpose(-3, -2).flatten(-2)


def _clamped(position: Tensor, held: Tensor) -> Scalar:
    """The position, in a form whose range the compiler knows. That saves it checks and tests."""
    return as_scalar(ops.minimum(ops.maximum(position[()], 0), held.shape[-2]))


@op
def _write(held: Tensor, new: Tensor, start: Tensor) -> None:
    """Put `new` into `held`, from position `start` on. A write past the end raises."""
    count = new.shape[-2]
    compute(lambda *b, t, d: held[*b, start + t, d], new.shape)  # checks that these places exist

    def element(*b: Scalar, t: Scalar, d: Scalar) -> Scalar:
        own = t - _clamped(start, held)
        return ops.where((own >= 0) & (own < count), new[*b, own, d], held[*b, t, d])

    held.assign(compute(element, held.shape))


class KVCache(Watched):
    """Keeps each attention layer's keys and values, so that a model reads each token only once.

    It has room for `length` positions. `position` counts the tokens so far. It is data, so one program
    serves every token. A step's cost follows `position`, and not `length`. `held` has the keys and
    values of each layer.

    >>> model, cache = nn.GPT(vocab=5, context=8, width=4, heads=2, layers=1), nn.KVCache(8)
    >>> _ = model([[1, 2]], cache=cache)
    >>> logits = model([[3]], cache=cache)
    >>> int(cache.position), np.allclose(logits, model([[1, 2, 3]])[:, -1:], atol=1e-6)
    (3, True)
    """

    _is_plain = True

    def __init__(self, length: int) -> None:
        self.length = length
        self.held: dict[Module, dict[int, tuple[Tensor, Tensor]]] = {}
        self._depth = 0
        with untraced():
            self.position = portable(ops.zeros((), dtype="int64"))

    def at(self, depth: int) -> KVCache:
        """Give this cache for one place in a stack, so a layer that is used twice has two sets of keys."""
        part = copy.copy(self)
        part._depth = depth
        return part

    def extended(
        self, layer: Module, keys: Tensor, values: Tensor, window: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add a layer's new keys and values. Returns all of them, and which each new query may see.

        With a `window`, a query sees only so many positions, its own included.
        """
        shapes = [(*x.shape[:-2], self.length, x.shape[-1]) for x in (keys, values)]
        own = self.held.get(layer, {})
        if self._depth not in own:
            # A program that makes them serves each fresh cache. One that is compiled ahead must find them.
            with untraced() if is_exact.get() else nullcontext():
                first, second = (portable(ops.zeros(shape, dtype=keys.dtype)) for shape in shapes)
            own[self._depth], self.held[layer] = (first, second), own
        held_keys, held_values = own[self._depth]
        if held_keys.shape != shapes[0]:
            raise ShapeError(
                f"this cache holds keys of shape {held_keys.shape}; make another for {shapes[0]}"
            )
        _write(held_keys, keys, self.position)
        _write(held_values, values, self.position)

        def visible(i: Scalar, j: Scalar) -> Scalar:
            own = _clamped(self.position, held_keys) + i
            return (j <= own) & (j > own - window) if window and window < self.length else j <= own

        return held_keys, held_values, compute(visible, (keys.shape[-2], self.length))

    def advance(self, count: int) -> None:
        """Move on, once every layer has seen `count` new tokens. Models that take a cache call this."""
        self.position.add_(count)

    def reset(self) -> None:
        """Forget all tokens, to start on another text."""
        self.position.assign(0)
        for held in leaves_of(list(self.held.values())):
            held.assign(0)


def causal_attention(
    layer: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache | None,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Let each position see itself and those before it, or only the last `window` of them.

    Each is (..., head, position, feature), and a group of query heads may share a head of `k` and `v`.
    """
    visible = None
    if cache:
        k, v, visible = cache.extended(layer, k, v, window)
    elif window and window < q.shape[-2]:
        visible = compute(lambda i, j: j > i - window, (q.shape[-2], k.shape[-2]))
    is_grouped = q.shape[-3] != k.shape[-3]
    if not (cache and is_grouped):
        return ops.scaled_dot_product_attention(
            q, k, v, visible, dropout, is_causal=not cache, enable_gqa=is_grouped
        )
    # Reading the cache is most of the cost, and a group that has an axis of its own does that once.
    groups, k, v = q.unflatten(-3, (k.shape[-3], -1)), k.unsqueeze(-3), v.unsqueeze(-3)
    mixed = ops.scaled_dot_product_attention(groups, k, v, visible, dropout)
    return mixed.flatten(-4, -3)


class PositionalEncoding(Module):
    """Adds sinusoids to (..., position, features), counting positions from `start`.

    >>> nn.PositionalEncoding()(eg.zeros(1, 4)).tolist()  # the sines and cosines of position 0
    [[0.0, 1.0, 0.0, 1.0]]
    """

    def __init__(self, dropout: float = 0.0) -> None:
        self.dropout = dropout

    def forward(self, input: Tensor, start: Any = 0) -> Tensor:
        x = as_tensor(input)
        return ops.dropout(
            x + ops.sinusoidal_positions(x.shape[-2], x.shape[-1], start, x.dtype),
            self.dropout,
            self.training,
        )


def _joined(masks: Sequence[Tensor]) -> Tensor | None:
    """Combine masks into one. Each is a term for the scores, or else true where a key is visible."""
    flags = [mask for mask in masks if mask.dtype is BOOL]
    terms = [mask for mask in masks if mask.dtype is not BOOL]
    visible = reduce(operator.and_, flags) if flags else None
    if not terms:
        return visible
    bias: Tensor = reduce(operator.add, terms)
    return bias if visible is None else ops.where(visible, bias, -math.inf)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: object = None,
        dtype: object = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(
                f"embed_dim, {embed_dim}, must be a multiple of num_heads, {num_heads}"
            )
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim

        def projection(outputs: int, inputs: int) -> Tensor:
            return init.xavier_uniform_(parameter((outputs, inputs), 0.0, device, dtype))

        self.in_proj_weight = (
            projection(3 * embed_dim, embed_dim) if len(set(widths)) == 1 else None
        )
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                projection(embed_dim, n) for n in widths
            )
        self.in_proj_bias = parameter((3 * embed_dim,), 0.0, device, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias.assign(0)

    def _projected(self, inputs: list[Tensor], is_self: bool) -> Sequence[Tensor]:
        if is_self and self.in_proj_weight is not None:
            return ops.linear(inputs[0], self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        packed, bias = self.in_proj_weight, self.in_proj_bias
        weights = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            if packed is None
            else packed.chunk(3)
        )
        return list(map(ops.linear, inputs, weights, [None] * 3 if bias is None else bias.chunk(3)))

    def _masks(
        self, q: Tensor, keys: int, attn_mask: Any, key_padding_mask: Any, valid_lens: Any
    ) -> list[Tensor]:
        """Shape the masks like the scores. A boolean one is negated, as its true hides a key."""
        batch, heads, queries = q.shape[:3]
        masks = []
        for name, mask, shapes, layout in (
            ("attn_mask", attn_mask, [(queries, keys), (batch * heads, queries, keys)], None),
            ("key_padding_mask", key_padding_mask, [(batch, keys), (keys,)], (-1, 1, 1, keys)),
            ("valid_lens", valid_lens, [(batch,), (batch, queries)], (batch, 1, -1, 1)),
        ):
            if mask is None:
                continue
            if (mask := as_tensor(mask)).shape not in shapes:
                raise ShapeError(
                    f"{name} must have shape {shapes[0]} or {shapes[1]}, not {mask.shape}"
                )
            mask = mask.view(layout or (-1, heads if mask.ndim == 3 else 1, queries, keys))
            if name == "valid_lens":
                mask = ops.arange(keys) >= mask
            if mask.dtype is not BOOL and not mask.dtype.is_floating_point:
                raise DTypeError(
                    f"a mask must be of bools or floats, not {mask.dtype}; use mask.bool()"
                )
            masks.append(~mask if mask.dtype is BOOL else mask)
        return masks

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        valid_lens: Any = None,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the weights if they are wanted.

        A query that may see no key gets zeros. `is_causal` needs no `attn_mask`. `valid_lens` is how
        many keys each batch entry, or each of its queries, may see. With a `cache`, attention is
        causal over all that it has been given.
        """
        inputs = [as_tensor(x) for x in (query, key, value)]
        is_batched = inputs[0].ndim == 3
        inputs = [
            x[None] if not is_batched else x if self.batch_first else x.transpose(0, 1)
            for x in inputs
        ]
        q, k, v = (
            split_heads(x, self.num_heads) for x in self._projected(inputs, query is key is value)
        )
        masks = self._masks(
            q, cache.length if cache else k.shape[-2], attn_mask, key_padding_mask, valid_lens
        )
        visible = None
        if cache:
            if q.shape[-2] != k.shape[-2]:
                raise ShapeError("a cache is for self-attention, with a new key for each new query")
            k, v, visible = cache.extended(self, k, v)
        elif is_causal and need_weights:
            visible = ops.ones(q.shape[-2], k.shape[-2], dtype=BOOL).tril()
        mask = _joined(masks if visible is None else [*masks, visible])

        p, weights = self.dropout if self.training else 0, None
        if need_weights:
            scores = q @ k.mT / math.sqrt(q.shape[-1])
            if mask is not None:
                scores = ops.where(mask, scores, -math.inf) if mask.dtype is BOOL else scores + mask
            is_blind = (scores == -math.inf).all(-1, True)
            weights = ops.dropout(
                scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0), p
            )
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = ops.scaled_dot_product_attention(
                q, k, v, mask, p, is_causal and visible is None
            )
        output = self.out_proj(join_heads(mixed))
        if not is_batched:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.transpose(0, 1), weights
