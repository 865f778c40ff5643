"""A GPT-2 style decoder. Its parameters have GPT-2's names."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..tracing.tensor import Tensor, as_tensor
from .attention import KVCache, join_heads, split_heads
from .layers import Embedding, Linear
from .module import Module, ModuleList
from .normalization import LayerNorm
from .stateless import Dropout

# From queries, keys and values, each (batch, head, position, feature), to a tensor of that shape.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class SelfAttention(Module):
    def __init__(
        self, width: int, heads: int, bias: bool, dropout: float, attention: Attention | None
    ) -> None:
        self.heads, self.attention = heads, attention
        self.c_attn = Linear(width, 3 * width, bias)
        self.c_proj = Linear(width, width, bias)
        self.attn_dropout, self.resid_dropout = Dropout(dropout), Dropout(dropout)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Any:
        q, k, v = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, -1))
        if self.attention is None:
            k, v, visible = cache.extended(self, k, v) if cache else (k, v, None)
            p = self.attn_dropout.p if self.attn_dropout.training else 0
            mixed = ops.scaled_dot_product_attention(q, k, v, visible, p, is_causal=not cache)
        else:
            mixed = self.attention(q, k, v)
            if getattr(mixed, "shape", None) != v.shape:
                raise ShapeError(
                    f"attention must return a tensor of shape {v.shape}, not {getattr(mixed, 'shape', mixed)}"
                )
        return self.resid_dropout(self.c_proj(join_heads(mixed)))


class FeedForward(Module):
    def __init__(self, width: int, bias: bool, dropout: float, approximate: str) -> None:
        self.approximate = approximate
        self.c_fc = Linear(width, 4 * width, bias)
        self.c_proj = Linear(4 * width, width, bias)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        return self.dropout(self.c_proj(ops.gelu(self.c_fc(x), self.approximate)))


class Block(Module):
    def __init__(
        self,
        width: int,
        heads: int,
        bias: bool,
        dropout: float,
        attention: Attention | None,
        approximate: str,
    ) -> None:
        self.ln_1 = LayerNorm(width, bias=bias)
        self.attn = SelfAttention(width, heads, bias, dropout, attention)
        self.ln_2 = LayerNorm(width, bias=bias)
        self.mlp = FeedForward(width, bias, dropout, approximate)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Any:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class GPT(Module):
    """From tokens of shape (batch, position) to logits. With `tie`, the output layer is the embedding.

    `attention(q, k, v)` replaces causal attention, and must do its own masking and dropout.
    `approximate` is GELU's.
    """

    def __init__(
        self,
        vocab: int,
        context: int,
        width: int,
        heads: int,
        layers: int,
        *,
        bias: bool = False,
        dropout: float = 0.0,
        tie: bool = True,
        init_std: float = 0.02,
        attention: Attention | None = None,
        approximate: str = "none",
    ) -> None:
        if min(vocab, context, width, heads, layers) < 1:
            raise ArgumentError(
                "a GPT's vocab, context, width, heads and layers must all be at least 1"
            )
        if width % heads:
            raise ArgumentError(
                f"the width, {width}, must be a multiple of the number of heads, {heads}"
            )
        self.vocab, self.context, self.takes_cache = vocab, context, attention is None
        self.config: dict[str, Any] = {}  # a pretrained model's, to be saved with it
        self.wte, self.wpe = Embedding(vocab, width), Embedding(context, width)
        self.drop = Dropout(dropout)
        self.h = ModuleList(
            Block(width, heads, bias, dropout, attention, approximate) for _ in range(layers)
        )
        self.ln_f = LayerNorm(width, bias=bias)
        self.lm_head = None if tie else Linear(width, vocab, bias=False)
        for name, module in self.named_modules():
            if isinstance(module, Linear | Embedding) and ".attention." not in f"{name}.":
                # Each layer adds two projections to the residual stream, whose variance should not grow.
                is_residual = name.endswith("c_proj")
                ops.normal_(
                    module.weight, 0.0, init_std / math.sqrt(2 * layers if is_residual else 1)
                )
                if isinstance(module, Linear) and module.bias is not None:
                    module.bias.assign(0)

    @staticmethod
    def from_pretrained(source: str | os.PathLike[str], dropout: float | None = None) -> GPT:
        """A GPT-2 from a folder or from the Hugging Face hub, in evaluation mode."""
        from . import pretrained

        return pretrained.load(source, dropout)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """As a folder that transformers loads."""
        from . import pretrained

        pretrained.save(self, folder)

    def forward(self, tokens: Any, cache: KVCache | None = None) -> Any:
        """With a cache, the tokens follow those that it has seen."""
        tokens = as_tensor(tokens)
        if not tokens.ndim or tokens.shape[-1] > self.context:
            raise ShapeError(
                f"tokens of shape {tokens.shape} do not fit a context of {self.context}"
            )
        if cache and not self.takes_cache:
            raise ArgumentError(
                "a GPT with your own attention takes no cache: that function cannot be told the position"
            )
        count = tokens.shape[-1]
        positions = (
            self.wpe(cache.position + ops.arange(count)) if cache else self.wpe.weight[:count]
        )
        x = self.drop(self.wte(tokens) + positions)
        for depth, block in enumerate(self.h):
            x = block(x, cache and cache.at(depth))
        if cache:
            cache.advance(count)
        return ops.linear(self.ln_f(x), (self.lm_head or self.wte).weight)
