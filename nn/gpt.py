"""A GPT-2 style decoder. Its parameters have GPT-2's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..tracing.tensor import Tensor, as_tensor
from . import gpt2_config, gpt2_weights, pretrained
from .attention import KVCache, join_heads, split_heads
from .containers import ModuleList
from .gpt2_config import not_a_gpt2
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


class GPT(Module):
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
    def from_pretrained(source: pretrained.Source, dropout: float | None = None) -> GPT:
        """Load a GPT-2 from a folder or from the Hugging Face hub, in evaluation mode.

        `dropout` replaces all of its dropout probabilities.

        >>> nn.GPT(vocab=10, context=8, width=4, heads=2, layers=1).save_pretrained("tiny")
        >>> nn.GPT.from_pretrained("tiny").context
        8
        """
        config = gpt2_config.checked(pretrained.read_config(source))
        with pretrained.opened_weights(source) as file:
            keys, tie = gpt2_weights.keys_by_name(file), "tie_word_embeddings"
            if config.get(tie, True) and not gpt2_weights.drop_tied_head(file, keys):
                config[tie] = False  # As in transformers, the stored weights overrule the config.
            model = GPT.from_config(config, dropout)
            gpt2_weights.fill(model.state_dict(), file, keys)
        return model.eval()

    def save_pretrained(self, folder: pretrained.Source) -> None:
        """Write the model as a folder that transformers loads."""
        pretrained.save(folder, self.to_config(), gpt2_weights.as_stored(self.state_dict()))

    @staticmethod
    def from_config(config: Mapping[str, Any], dropout: float | None = None) -> GPT:
        """Build a model with random weights, from a config that `to_config` gave or that is checked."""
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
        is_double = config.get("dtype", config.get("torch_dtype")) == "float64"
        return model.double() if is_double else model

    def to_config(self) -> dict[str, Any]:
        """Describe the model as a `config.json` does. Raise if it has changes that no config can say."""
        _require_standard_parts(self)
        (vocab, width), context = self.wte.weight.shape, len(self.wpe.weight)
        blocks: list[Any] = list(self.h)
        head = self.lm_head
        gpt2_weights.require_standard(
            self.state_dict(), vocab, context, width, len(blocks), bool(head)
        )
        by_layer = {key: [layer.p for layer in layers] for key, layers in _dropouts(self).items()}
        by_layer |= {
            "n_head": [block.attn.heads for block in blocks],
            "activation_function": [
                "gelu_new" if block.mlp.approximate == "tanh" else "gelu" for block in blocks
            ],
            "layer_norm_epsilon": [norm.eps for norm in _norms(self)],
            "dtype": [str(x.dtype) for x in self.parameters()],
        }
        for key, values in by_layer.items():
            if len(set(values)) != 1:
                raise not_a_gpt2(f"its layers differ in {key}")
        settings = {key: values[0] for key, values in by_layer.items()} | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": vocab,
            "n_positions": context,
            "n_embd": width,
            "n_layer": len(blocks),
            "tie_word_embeddings": head is None or head.weight is self.wte.weight,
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
        return ops.linear(self.ln_f(x), (self.lm_head or self.wte).weight)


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


def _require_standard_parts(model: GPT) -> None:
    """Raise if the user has added a module, or changed what one computes."""
    parts: dict[str, type] = {"": GPT, "wte": Embedding, "wpe": Embedding, "drop": Dropout}
    parts |= {"h": ModuleList, "ln_f": LayerNorm, "lm_head": Linear}
    block = {"": Block, ".attn": SelfAttention, ".mlp": FeedForward}
    block |= dict.fromkeys([".ln_1", ".ln_2"], LayerNorm)
    block |= dict.fromkeys([".attn.c_attn", ".attn.c_proj", ".mlp.c_fc", ".mlp.c_proj"], Linear)
    block |= dict.fromkeys([".attn.attn_dropout", ".attn.resid_dropout", ".mlp.dropout"], Dropout)
    parts |= {f"h.{k}{name}": kind for k in range(len(model.h)) for name, kind in block.items()}
    for name, module in model.named_modules():
        forward = getattr(module.forward, "__func__", None)
        if getattr(module, "attention", None) is not None:
            raise not_a_gpt2("it has your own attention")
        if name not in parts or forward is not parts[name].forward:  # type: ignore[attr-defined]
            raise not_a_gpt2(f"{name or 'its forward'} is your own")
