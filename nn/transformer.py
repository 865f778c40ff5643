"""The encoder, the decoder and the encoder-decoder of Vaswani et al., laid out as in PyTorch."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from .. import ops
from ..base.errors import ArgumentError
from ..tracing.tensor import Tensor, as_tensor
from . import init
from .attention import KVCache, MultiheadAttention
from .containers import ModuleList
from .layers import Linear
from .module import Module
from .normalization import LayerNorm
from .stateless import Dropout

Activation = str | Callable[[Tensor], Tensor]


class _Layer(Module):
    """Attention sublayers and then a feed-forward one, each with a norm, a dropout and a residual."""

    attentions: tuple[str, ...]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise ArgumentError(
                f"activation must be 'relu', 'gelu' or a function, not {activation!r}"
            )
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        for name in self.attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, **placement
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.dropout, self.norm_first = Dropout(dropout), norm_first
        self.activation = getattr(ops, activation) if isinstance(activation, str) else activation
        for number in range(1, len(self.attentions) + 2):
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, **placement)
            setattr(self, f"norm{number}", norm)
            setattr(self, f"dropout{number}", Dropout(dropout))

    def _run(self, input: Any, *attentions: Callable[[Tensor], Tensor]) -> Tensor:
        def feed_forward(x: Tensor) -> Tensor:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        x = as_tensor(input)
        for number, sublayer in enumerate((*attentions, feed_forward), 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = (
                x + dropout(sublayer(norm(x)))
                if self.norm_first
                else norm(x + dropout(sublayer(x)))
            )
        return x


class TransformerEncoderLayer(_Layer):
    """Applies self-attention and then a feed-forward network, each with a residual and a norm."""

    attentions = ("self_attn",)

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        masks = {"attn_mask": src_mask, "is_causal": is_causal, "cache": cache}
        return self._run(
            src, lambda x: self.self_attn(x, x, x, src_key_padding_mask, False, **masks)[0]
        )


class TransformerDecoderLayer(_Layer):
    """Applies self-attention, attention to the encoder's memory, and a feed-forward network."""

    attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        if cache and memory_is_causal:
            raise ArgumentError("with a cache, give each step's memory_mask, not memory_is_causal")
        own = {"attn_mask": tgt_mask, "is_causal": tgt_is_causal, "cache": cache}
        across = {"attn_mask": memory_mask, "is_causal": memory_is_causal}
        return self._run(
            tgt,
            lambda x: self.self_attn(x, x, x, tgt_key_padding_mask, False, **own)[0],
            lambda x: self.multihead_attn(
                x, memory, memory, memory_key_padding_mask, False, **across
            )[0],
        )


class _Stack(Module):
    def __init__(self, layer: _Layer, num_layers: int, norm: Module | None) -> None:
        self.layers, self.norm = ModuleList(copy.deepcopy(layer) for _ in range(num_layers)), norm
        self.num_layers, self.batch_first = num_layers, layer.self_attn.batch_first

    def _run(self, x: Tensor, *args: Any, cache: KVCache | None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(x, *args, **({"cache": cache.at(depth)} if cache else {}))
        if cache:
            cache.advance(x.shape[-2 if self.batch_first else 0])
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Applies `num_layers` copies of an encoder layer in turn, and then `norm`."""

    def __init__(
        self, encoder_layer: TransformerEncoderLayer, num_layers: int, norm: Module | None = None
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        return self._run(src, mask, src_key_padding_mask, bool(is_causal), cache=cache)


class TransformerDecoder(_Stack):
    """Applies `num_layers` copies of a decoder layer in turn, and then `norm`."""

    def __init__(
        self, decoder_layer: TransformerDecoderLayer, num_layers: int, norm: Module | None = None
    ) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._run(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal, cache=cache)


class Transformer(Module):
    """Encodes a source sequence, and decodes a target sequence that attends to it."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        *,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        settings = (
            d_model,
            nhead,
            dim_feedforward,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        norms = [
            LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            for _ in range(2)
        ]
        self.encoder = TransformerEncoder(
            TransformerEncoderLayer(*settings), num_encoder_layers, norms[0]
        )
        self.decoder = TransformerDecoder(
            TransformerDecoderLayer(*settings), num_decoder_layers, norms[1]
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: object = None, dtype: object = None
    ) -> Tensor:
        return ops.full((sz, sz), -math.inf, dtype=dtype, device=device).triu(1)
