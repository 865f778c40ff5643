"""A GPT-2 style decoder. Its parameters have GPT-2's names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import ops
from ..dsl.errors import ArgumentError, ShapeError
from ..runtime.tensor import Tensor, as_tensor
from .layers import Dropout, Embedding, LayerNorm, Linear
from .module import Module, ModuleList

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

    def forward(self, x: Tensor) -> Any:
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(-3, -2)
            for part in self.c_attn(x).chunk(3, -1)
        )
        if self.attention is None:
            p = self.attn_dropout.p if self.attn_dropout.training else 0
            mixed = ops.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        else:
            mixed = self.attention(q, k, v)
            if getattr(mixed, "shape", None) != v.shape:
                raise ShapeError(
                    f"attention must return a tensor of shape {v.shape}, not {getattr(mixed, 'shape', mixed)}"
                )
        return self.resid_dropout(self.c_proj(mixed.transpose(-3, -2).flatten(-2)))


class FeedForward(Module):
    def __init__(self, width: int, bias: bool, dropout: float) -> None:
        self.c_fc = Linear(width, 4 * width, bias)
        self.c_proj = Linear(4 * width, width, bias)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        return self.dropout(self.c_proj(ops.gelu(self.c_fc(x))))


class Block(Module):
    def __init__(
        self, width: int, heads: int, bias: bool, dropout: float, attention: Attention | None
    ) -> None:
        self.ln_1 = LayerNorm(width, bias=bias)
        self.attn = SelfAttention(width, heads, bias, dropout, attention)
        self.ln_2 = LayerNorm(width, bias=bias)
        self.mlp = FeedForward(width, bias, dropout)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(Module):
    """From tokens of shape (batch, position) to logits. With `tie`, the output layer is the embedding.

    `attention(q, k, v)` replaces causal attention, and must do its own masking.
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
    ) -> None:
        if min(vocab, context, width, heads, layers) < 1:
            raise ArgumentError(
                "a GPT's vocab, context, width, heads and layers must all be at least 1"
            )
        if width % heads:
            raise ArgumentError(
                f"the width, {width}, must be a multiple of the number of heads, {heads}"
            )
        self.vocab, self.context = vocab, context
        self.wte, self.wpe = Embedding(vocab, width), Embedding(context, width)
        self.drop = Dropout(dropout)
        self.h = ModuleList(Block(width, heads, bias, dropout, attention) for _ in range(layers))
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

    def forward(self, tokens: Any) -> Any:
        tokens = as_tensor(tokens)
        if not tokens.ndim or tokens.shape[-1] > self.context:
            raise ShapeError(
                f"tokens of shape {tokens.shape} do not fit a context of {self.context}"
            )
        x = self.drop(self.wte(tokens) + self.wpe.weight[: tokens.shape[-1]])
        for block in self.h:
            x = block(x)
        return ops.linear(self.ln_f(x), (self.lm_head or self.wte).weight)
