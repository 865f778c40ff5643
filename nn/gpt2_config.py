"""A GPT-2's `config.json`: its settings, their defaults, and the values that we can follow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import ArgumentError
from . import hub_config

DEFAULTS: dict[str, Any] = {  # transformers'
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
APPROXIMATIONS = dict.fromkeys(["gelu", "gelu_python"], "none") | dict.fromkeys(
    ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "tanh"
)
_CHOICES: dict[str, list[Any]] = hub_config.CHOICES | {
    "model_type": ["gpt2"],
    "activation_function": list(APPROXIMATIONS),
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
# These say nothing of the logits, and are kept to be saved again.
_NOTES = """
    n_ctx n_special predict_special_tokens classifier_dropout reorder_and_upcast_attn
    summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
"""


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Put each setting under its main name, and raise for one that we would not follow."""
    config = {key: value for key, value in given.items() if key not in _ALIASES}
    config |= {key: given[alias] for alias, key in _ALIASES.items() if alias in given}
    for key, default in DEFAULTS.items():
        kinds = (int, float) if type(default) is float else (type(default),)
        if type(config.get(key, default)) not in kinds:
            raise ArgumentError(f"a GPT-2's {key} cannot be {config[key]!r}")
    choices = _CHOICES | {"n_inner": [None, 4 * (DEFAULTS | config)["n_embd"]]}
    hub_config.require_followed("nn.GPT", config, choices, [*DEFAULTS, *_NOTES.split()])
    return config


def updated(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make the config to save: a model's present settings, and the notes of the one it came with."""
    outdated = {*_ALIASES, *_CHOICES, "n_inner"}
    return {
        "bos_token_id": None,
        "eos_token_id": None,
        **{key: value for key, value in config.items() if key not in outdated},
        **settings,
    }
