"""The `config.json` of Llama and its relatives: each one's defaults, and the values that we follow."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..base.errors import ArgumentError
from . import hub_config
from .rotary import TRAINED_CONTEXT, Rotary

# The defaults are transformers'. A relative follows only the settings that it has one for.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": _LLAMA | {"attention_bias": False, "mlp_bias": False},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,  # transformers' name for a Mistral with layer_types
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128, "attention_bias": False},
}
MODEL_TYPES = tuple(_DEFAULTS)

_MAY_BE_NONE = ("num_key_value_heads", "head_dim", "sliding_window")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", TRAINED_CONTEXT)
_NOTES = (
    "pretraining_tp",
    "is_llama_config",
    "max_sequence_length",
    "unsloth_fixed",
    "unsloth_version",
)


@dataclass(frozen=True)
class Design:
    """All that a config says of what the model computes."""

    vocab: int
    context: int
    width: int
    hidden: int  # features inside the feed-forward layer
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer
    rotary: Rotary
    eps: float
    dropout: float
    input_bias: bool  # of the queries, keys and values
    output_bias: bool
    mlp_bias: bool
    norms_heads: bool
    tie: bool
    padding: int | None
    init_std: float


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Raise for a setting that we would not follow. The result says its type, and whether it is tied."""
    config = {"model_type": "llama", "tie_word_embeddings": False, **given}
    design_of(config)
    return config


def design_of(config: Mapping[str, Any]) -> Design:
    kind, settings = config["model_type"], _settings(config)
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    key_heads = settings["num_key_value_heads"] or heads
    head_size, context = settings["head_dim"] or width // heads, settings["max_position_embeddings"]
    if heads % key_heads:
        raise ArgumentError(
            f"num_attention_heads, {heads}, must be a multiple of num_key_value_heads, {key_heads}"
        )
    if head_size % 2 or not head_size:
        raise ArgumentError(f"rotary positions need an even head_dim, not {head_size}")
    vocab, padding = settings["vocab_size"], config.get("pad_token_id")
    return Design(
        vocab=vocab,
        context=context,
        width=width,
        hidden=settings["intermediate_size"],
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        windows=_windows(settings, config.get("layer_types")),
        rotary=Rotary.of(_rope_parameters(config), head_size, context),
        eps=settings["rms_norm_eps"],
        dropout=settings["attention_dropout"],
        input_bias=settings.get("attention_bias", kind == "qwen2"),
        output_bias=settings.get("attention_bias", False),
        mlp_bias=settings.get("mlp_bias", False),
        norms_heads=kind == "qwen3",
        tie=settings["tie_word_embeddings"],
        padding=padding if type(padding) is int and -vocab <= padding < vocab else None,
        init_std=settings["initializer_range"],
    )


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give the value of each setting that has a default, once the config is known to be in order."""
    kind = config["model_type"]
    defaults = _DEFAULTS[kind if kind in MODEL_TYPES else "llama"]
    # Another relative's setting may only have the value that describes this one.
    fixed: dict[str, list[Any]] = {
        "attention_bias": [kind == "qwen2"],
        "mlp_bias": [False],
        "sliding_window": [None],
        "use_sliding_window": [False],
    }
    choices = hub_config.CHOICES | {key: fixed[key] for key in fixed if key not in defaults}
    choices |= {"model_type": list(MODEL_TYPES), "hidden_act": ["silu", "swish"]}
    choices |= {"rope_interleaved": [False], "use_mrope": [False]}
    hub_config.require_followed(
        "nn.Llama", config, choices, [*defaults, "layer_types", *_ROPE, *_NOTES]
    )
    settings = {key: config.get(key, default) for key, default in defaults.items()}
    for key, value in settings.items():
        is_unused = key == "sliding_window" and not settings.get("use_sliding_window", True)
        if not (is_unused or _is_valid(key, value, defaults[key])):
            raise ArgumentError(f"nn.Llama cannot have {key} {value!r}")
    return settings


def _is_valid(key: str, value: Any, default: Any) -> bool:
    if value is None:
        return key in _MAY_BE_NONE
    if type(default) is bool:
        return type(value) is bool
    if type(default) is float:
        most = 1 if key == "attention_dropout" else math.inf
        return type(value) in (int, float) and 0 <= value <= most
    return type(value) is int and value >= (key != "max_window_layers")


def _windows(settings: Mapping[str, Any], kinds: Any) -> tuple[int | None, ...]:
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    depth, first = settings["num_hidden_layers"], settings.get("max_window_layers", 0)
    if kinds is None:
        return tuple(window if k >= first else None for k in range(depth))
    if not isinstance(kinds, list) or len(kinds) != depth:
        raise ArgumentError(f"layer_types must list all {depth} layers, and not be {kinds!r}")
    for kind in kinds:
        if kind != _FULL and not (kind == _SLIDING and window):
            reason = " with no sliding_window in use" if kind == _SLIDING else ""
            raise ArgumentError(f"nn.Llama cannot have {kind!r} in layer_types{reason}")
    return tuple(window if kind == _SLIDING else None for kind in kinds)


def layer_types(windows: Iterable[int | None]) -> list[str]:
    return [_SLIDING if window else _FULL for window in windows]


def _rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the older settings and the newer into one, in the order in which transformers does."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key) or {}, dict):
        raise ArgumentError(f"nn.Llama cannot have {key} {given!r}")
    older = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    trained = {TRAINED_CONTEXT: config[TRAINED_CONTEXT]} if TRAINED_CONTEXT in config else {}
    return {"rope_theta": 10000.0} | older | given | trained
