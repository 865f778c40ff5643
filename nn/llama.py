"""A Llama style decoder, which Mistral, Qwen2 and Qwen3 are too. Its parameters have their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..tracing.function import op
from ..tracing.notation import compute
from ..tracing.tensor import Tensor, as_tensor
from . import llama_config
from .attention import KVCache, causal_attention, join_heads
from .containers import ModuleList
from .language_model import LanguageModel, cannot_save, common_settings, draw_weights, widened
from .layers import Embedding, Linear, fills_parameters
from .llama_config import Design
from .module import Module
from .normalization import RMSNorm
from .rotary import rotated
from .shards import Stored
from .weight_layout import Layout

Turns = tuple[Tensor, Tensor]  # the cosines and sines of the positions
_SIZES = (
    "vocab_size",
    "max_position_embeddings",
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
)


class LlamaLayout(Layout):
    prefix, embedding = "model.", "embed_tokens.weight"

    def is_derived(self, name: str, stored: Stored) -> bool:
        return name.endswith("rotary_emb.inv_freq")  # transformers goes by the config too


class Projection(Linear):
    """A linear layer whose weights may be narrower than its input."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else widened(self.bias, input)
        return ops.linear(input, widened(self.weight, input), bias)


class SelfAttention(Module):
    def __init__(self, design: Design, window: int | None) -> None:
        width, size = design.width, design.head_size
        self.head_size, self.window, self.dropout = size, window, design.dropout
        self.q_proj = Projection(width, design.heads * size, design.input_bias)
        self.k_proj = Projection(width, design.key_heads * size, design.input_bias)
        self.v_proj = Projection(width, design.key_heads * size, design.input_bias)
        self.o_proj = Projection(design.heads * size, width, design.output_bias)
        self.q_norm = RMSNorm(size, design.eps) if design.norms_heads else None
        self.k_norm = RMSNorm(size, design.eps) if design.norms_heads else None

    def forward(self, x: Tensor, turns: Turns, cache: KVCache | None = None) -> Tensor:
        q, k, v = (
            y.unflatten(-1, (y.shape[-1] // self.head_size, self.head_size))
            for y in (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        q, k, v = (y.transpose(-3, -2) for y in (rotated(q, *turns), rotated(k, *turns), v))
        p = self.dropout if self.training else 0
        return self.o_proj(join_heads(causal_attention(self, q, k, v, cache, p, self.window)))


@op
def gated(gate: Tensor, x: Tensor) -> Tensor:
    """As one stage, so that the backward pass keeps only the two operands."""
    return compute(lambda *i: ops.silu(gate[i]) * x[i], x.shape)


class FeedForward(Module):
    def __init__(self, design: Design) -> None:
        self.gate_proj = Projection(design.width, design.hidden, design.mlp_bias)
        self.up_proj = Projection(design.width, design.hidden, design.mlp_bias)
        self.down_proj = Projection(design.hidden, design.width, design.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


class Block(Module):
    def __init__(self, design: Design, window: int | None) -> None:
        self.self_attn, self.mlp = SelfAttention(design, window), FeedForward(design)
        self.input_layernorm = RMSNorm(design.width, design.eps)
        self.post_attention_layernorm = RMSNorm(design.width, design.eps)

    def forward(self, x: Tensor, turns: Turns, cache: KVCache | None = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turns, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel):
    """Predicts each next token: it maps tokens (batch, position) to logits (batch, position, vocab).

    Weights of a half type only save memory and its traffic: outside `autocast`, it computes in float32.

    Args:
        context: The most positions that it was meant to see at once.
        width: The features of each position.
        settings: Any others of a `config.json`, such as `model_type` ("llama", "mistral", "qwen2" or
            "qwen3"), `num_key_value_heads`, `intermediate_size` and `rope_parameters`.

    >>> model = nn.Llama(vocab=10, context=8, width=8, heads=2, layers=1, num_key_value_heads=1)
    >>> model([[3, 1, 4]]).shape
    (1, 3, 10)
    """

    model_types = llama_config.MODEL_TYPES
    widens_weights = takes_cache = True
    _layout = LlamaLayout()
    _checked = staticmethod(llama_config.checked)

    def __init__(
        self, vocab: int, context: int, width: int, heads: int, layers: int, **settings: Any
    ) -> None:
        if twice := [key for key in _SIZES if key in settings]:
            raise ArgumentError(f"one of a Llama's first five arguments is its {twice[0]}")
        config: dict[str, Any] = dict(
            zip(_SIZES, (vocab, context, width, heads, layers), strict=True)
        )
        # transformers' defaults for these suit only its own default sizes.
        config |= {"intermediate_size": 4 * width, "num_key_value_heads": heads}
        config |= {"head_dim": width // heads if heads else None}
        config |= {"bos_token_id": None, "eos_token_id": None}
        self._assemble(llama_config.checked(config | settings))

    @staticmethod
    def _built(config: Mapping[str, Any], dropout: float | None) -> Llama:
        model = Llama.__new__(Llama)
        model._assemble(dict(config) | ({} if dropout is None else {"attention_dropout": dropout}))
        return model

    def _assemble(self, config: dict[str, Any]) -> None:
        self.config, design = config, llama_config.design_of(config)
        self.vocab, self.context, self.rotary = design.vocab, design.context, design.rotary
        self.embed_tokens = Embedding(design.vocab, design.width, design.padding)
        self.layers = ModuleList(Block(design, window) for window in design.windows)
        self.norm = RMSNorm(design.width, design.eps)
        self.lm_head = None if design.tie else Projection(design.width, design.vocab, bias=False)
        for module in self.modules():
            draw_weights(module, design.init_std)
        if design.padding is not None and fills_parameters():
            self.embed_tokens.weight[design.padding] = 0

    def _described(self) -> dict[str, Any]:
        blocks: list[Any] = list(self.layers)
        attentions = [block.self_attn for block in blocks]
        by_layer = {
            "attention_dropout": [attention.dropout for attention in attentions],
            "head_dim": [attention.head_size for attention in attentions],
            "rms_norm_eps": [x.eps for x in self.modules() if isinstance(x, RMSNorm)],
        }
        config = self.config | common_settings(by_layer)
        config |= {"vocab_size": len(self.embed_tokens.weight), "num_hidden_layers": len(blocks)}
        config["max_position_embeddings"] = self.context
        config["architectures"] = [f"{config['model_type'].capitalize()}ForCausalLM"]
        if isinstance(config.get("layer_types"), list):
            config["layer_types"] = llama_config.layer_types(x.window for x in attentions)
        design = llama_config.design_of(config)
        if design.windows != tuple(attention.window for attention in attentions):
            raise cannot_save("its windows are not its config's sliding_window")
        if design.rotary != self.rotary:
            raise cannot_save("its rotary positions are not its config's")
        return config

    def forward(self, tokens: Any, cache: KVCache | None = None) -> Tensor:
        """Compute the logits. With a cache, the tokens follow those that it has seen."""
        tokens = as_tensor(tokens)
        if not tokens.ndim:
            raise ShapeError("tokens need an axis of positions, and cannot be one number")
        x, count = self.embed_tokens(tokens), tokens.shape[-1]
        x = x.to(x.dtype.working)
        turns = self.rotary.turns(cache.position if cache else 0, count, x.dtype)
        for depth, block in enumerate(self.layers):
            x = block(x, turns, cache and cache.at(depth))
        if cache:
            cache.advance(count)
        return self._logits(self.norm(x), self.embed_tokens)
