"""A GPT-2 style decoder. Its parameters have GPT-2's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..tracing.tensor import Tensor, as_tensor
from . import gpt2_config
from .attention import KVCache, causal_attention, join_heads, split_heads
from .containers import ModuleList
from .gpt2_weights import Gpt2Layout
from .language_model import LanguageModel, cannot_save, common_settings, draw_weights
from .layers import Embedding, Linear
from .module import Module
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

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        q, k, v = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, -1))
        if self.attention is None:
            p = self.attn_dropout.p if self.attn_dropout.training else 0
            mixed = causal_attention(self, q, k, v, cache, p)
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

    def forward(self, x: Tensor) -> Tensor:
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

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class GPT(LanguageModel):
    """Predicts each next token: it maps tokens (batch, position) to logits (batch, position, vocab).

    Args:
        context: The most positions that it sees at once.
        width: The features of each position, which the `heads` divide among them.
        tie: Whether the output layer is the embedding.
        attention: A function of `(q, k, v)` that replaces causal attention, and must do its own
            masking and dropout.
        approximate: GELU's, "none" or "tanh".

    >>> model = nn.GPT(vocab=10, context=8, width=4, heads=2, layers=1)
    >>> model([[3, 1, 4]]).shape
    (1, 3, 10)
    """

    model_types = ("gpt2",)
    _layout = Gpt2Layout()
    _checked = staticmethod(gpt2_config.checked)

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
        self.config = {}
        self.wte, self.wpe = Embedding(vocab, width), Embedding(context, width)
        self.drop = Dropout(dropout)
        self.h = ModuleList(
            Block(width, heads, bias, dropout, attention, approximate) for _ in range(layers)
        )
        self.ln_f = LayerNorm(width, bias=bias)
        self.lm_head = None if tie else Linear(width, vocab, bias=False)
        for name, module in self.named_modules():
            if ".attention." not in f"{name}.":
                # Each layer adds two projections to the residual stream, whose variance should not grow.
                is_residual = name.endswith("c_proj")
                draw_weights(module, init_std / math.sqrt(2 * layers if is_residual else 1))

    @staticmethod
    def _built(config: Mapping[str, Any], dropout: float | None) -> GPT:
        settings = gpt2_config.DEFAULTS | dict(config)
        model = GPT(
            *(
                settings[key]
                for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
            ),
            bias=True,
            tie=settings["tie_word_embeddings"],
            init_std=settings["initializer_range"],
            approximate=gpt2_config.APPROXIMATIONS[settings["activation_function"]],
        )
        for norm in _norms(model):
            norm.eps = settings["layer_norm_epsilon"]
        for key, layers in _dropouts(model).items():
            for layer in layers:
                layer.p = settings[key] if dropout is None else dropout
        model.config = dict(config)
        return model

    def _described(self) -> dict[str, Any]:
        blocks: list[Any] = list(self.h)
        if any(block.attn.attention is not None for block in blocks):
            raise cannot_save("it has your own attention")
        by_layer = {key: [layer.p for layer in layers] for key, layers in _dropouts(self).items()}
        by_layer |= {
            "n_head": [block.attn.heads for block in blocks],
            "activation_function": [
                "gelu_new" if block.mlp.approximate == "tanh" else "gelu" for block in blocks
            ],
            "layer_norm_epsilon": [norm.eps for norm in _norms(self)],
        }
        vocab, width = self.wte.weight.shape
        settings = common_settings(by_layer) | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": vocab,
            "n_positions": len(self.wpe.weight),
            "n_embd": width,
            "n_layer": len(blocks),
        }
        return gpt2_config.updated(self.config, settings)

    def forward(self, tokens: Any, cache: KVCache | None = None) -> Tensor:
        """Compute the logits. With a cache, the tokens follow those that it has seen."""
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
        return self._logits(self.ln_f(x), self.wte)


def _norms(model: GPT) -> list[LayerNorm]:
    return [module for module in model.modules() if isinstance(module, LayerNorm)]


def _dropouts(model: GPT) -> dict[str, list[Any]]:
    """Group a model's dropout layers by the setting of the config that gives their probability."""
    blocks: list[Any] = list(model.h)
    return {
        "embd_pdrop": [model.drop],
        "attn_pdrop": [block.attn.attn_dropout for block in blocks],
        "resid_pdrop": [
            layer for block in blocks for layer in (block.attn.resid_dropout, block.mlp.dropout)
        ],
    }
