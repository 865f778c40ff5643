"""A GPT-2's `config.json`: its settings, their defaults, and the values that we can follow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import ArgumentError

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
_FLOATS = [None, "float32", "float16", "bfloat16", "float64"]
_CHOICES: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": list(APPROXIMATIONS),
    "dtype": _FLOATS,
    "torch_dtype": _FLOATS,
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "is_causal": [True],
    "pruned_heads": [{}, None],
    "torchscript": [False],  # which unties the output layer
}
# These say nothing of the logits, and are kept to be saved again.
_NOTES = """
    _name_or_path architectures transformers_version n_ctx n_special predict_special_tokens
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    tokenizer_class prefix task_specific_params finetuning_task problem_type
    id2label label2id num_labels _num_labels classifier_dropout
    summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
    use_cache output_past output_attentions output_hidden_states return_dict is_decoder
    gradient_checkpointing chunk_size_feed_forward reorder_and_upcast_attn use_bfloat16 tf_legacy_loss
    attn_implementation _attn_implementation _attn_implementation_autoset _commit_hash
    cross_attention_hidden_size tie_encoder_decoder
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores eos_token_ids
    return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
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
    for key, values in choices.items():
        if key in config and config[key] not in values:
            raise ArgumentError(
                f"nn.GPT is a GPT-2, and cannot have {key} {config[key]!r}; try eg.from_torch"
            )
    if unknown := sorted(config.keys() - {*DEFAULTS, *choices, *_NOTES.split()}):
        raise ArgumentError(
            f"nn.GPT cannot follow {', '.join(unknown)}; remove from config.json what does not "
            "change the model, or try eg.from_torch"
        )
    return config


def not_a_gpt2(reason: str) -> ArgumentError:
    return ArgumentError(f"this model is not a GPT-2: {reason}; use eg.save_checkpoint")


def updated(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make the config to save: a model's present settings, and the notes of the one it came with."""
    outdated = {*_ALIASES, *_CHOICES, "n_inner"}
    return {
        "bos_token_id": None,
        "eos_token_id": None,
        **{key: value for key, value in config.items() if key not in outdated},
        **settings,
    }
