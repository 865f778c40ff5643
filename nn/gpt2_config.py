"""A GPT-2's `config.json`: the model that it describes, and the one that describes a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import ArgumentError
from .gpt import GPT, Block, FeedForward, SelfAttention
from .layers import Embedding, Linear
from .module import ModuleList
from .normalization import LayerNorm
from .stateless import Dropout

_DEFAULTS: dict[str, Any] = {  # transformers'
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
_APPROXIMATIONS = dict.fromkeys(["gelu", "gelu_python"], "none") | dict.fromkeys(
    ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "tanh"
)
_FLOATS = [None, "float32", "float16", "bfloat16", "float64"]
_CHOICES: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": list(_APPROXIMATIONS),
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
    """Each setting under its main name. One that we would not follow raises."""
    config = {key: value for key, value in given.items() if key not in _ALIASES}
    config |= {key: given[alias] for alias, key in _ALIASES.items() if alias in given}
    for key, default in _DEFAULTS.items():
        kinds = (int, float) if type(default) is float else (type(default),)
        if type(config.get(key, default)) not in kinds:
            raise ArgumentError(f"a GPT-2's {key} cannot be {config[key]!r}")
    choices = _CHOICES | {"n_inner": [None, 4 * (_DEFAULTS | config)["n_embd"]]}
    for key, values in choices.items():
        if key in config and config[key] not in values:
            raise ArgumentError(
                f"nn.GPT is a GPT-2, and cannot have {key} {config[key]!r}; try eg.from_torch"
            )
    if unknown := sorted(config.keys() - {*_DEFAULTS, *choices, *_NOTES.split()}):
        raise ArgumentError(
            f"nn.GPT cannot follow {', '.join(unknown)}; remove from config.json what does not "
            "change the model, or try eg.from_torch"
        )
    return config


def from_config(config: Mapping[str, Any], dropout: float | None = None) -> GPT:
    """With random weights, from a config that is `checked`, or is the `config_of` a model."""
    settings = _DEFAULTS | dict(config)
    model = GPT(
        *(settings[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")),
        bias=True,
        tie=settings["tie_word_embeddings"],
        init_std=settings["initializer_range"],
        approximate=_APPROXIMATIONS[settings["activation_function"]],
    )
    for norm in _norms(model):
        norm.eps = settings["layer_norm_epsilon"]
    for key, layers in _dropouts(model).items():
        for layer in layers:
            layer.p = settings[key] if dropout is None else dropout
    model.config = dict(config)
    return model.double() if config.get("dtype", config.get("torch_dtype")) == "float64" else model


def _norms(model: GPT) -> list[LayerNorm]:
    return [module for module in model.modules() if isinstance(module, LayerNorm)]


def _dropouts(model: GPT) -> dict[str, list[Any]]:
    blocks: list[Any] = list(model.h)
    return {
        "embd_pdrop": [model.drop],
        "attn_pdrop": [block.attn.attn_dropout for block in blocks],
        "resid_pdrop": [
            layer for block in blocks for layer in (block.attn.resid_dropout, block.mlp.dropout)
        ],
    }


def _not_a_gpt2(reason: str) -> ArgumentError:
    return ArgumentError(f"this model is not a GPT-2: {reason}; use eg.save_checkpoint")


def _require_standard_parts(model: GPT) -> None:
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
            raise _not_a_gpt2("it has your own attention")
        if name not in parts or forward is not parts[name].forward:  # type: ignore[attr-defined]
            raise _not_a_gpt2(f"{name or 'its forward'} is your own")


def _require_standard_tensors(model: GPT, vocab: int, context: int, width: int) -> None:
    shapes = {"wte": (vocab, width), "wpe": (context, width), "lm_head": (vocab, width)}
    layers = {"ln_1": (width,), "ln_2": (width,)}
    layers_2d = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    layers_2d |= {"mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    biased: dict[str, tuple[int, ...]] = {"ln_f": (width,)} | {
        f"h.{k}.{name}": shape
        for k in range(len(model.h))
        for name, shape in (*layers.items(), *layers_2d.items())
    }
    weights = {f"{name}.weight": shape for name, shape in (*shapes.items(), *biased.items())}
    allowed = weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    own = model.state_dict()
    for name, x in own.items():
        if allowed.get(name) != x.shape:
            raise _not_a_gpt2(f"it has {name}, of shape {x.shape}")
    if (
        missing := weights.keys()
        - own.keys()
        - ({"lm_head.weight"} if not model.lm_head else set())
    ):
        raise _not_a_gpt2(f"it lacks {min(missing)}")


def config_of(model: GPT) -> dict[str, Any]:
    """Raises if the model has been changed in a way that no config can say."""
    _require_standard_parts(model)
    (vocab, width), context = model.wte.weight.shape, len(model.wpe.weight)
    _require_standard_tensors(model, vocab, context, width)
    blocks: list[Any] = list(model.h)
    by_layer = {key: [layer.p for layer in layers] for key, layers in _dropouts(model).items()} | {
        "n_head": [block.attn.heads for block in blocks],
        "activation_function": [
            "gelu_new" if block.mlp.approximate == "tanh" else "gelu" for block in blocks
        ],
        "layer_norm_epsilon": [norm.eps for norm in _norms(model)],
        "dtype": [str(x.dtype) for x in model.parameters()],
    }
    for key, values in by_layer.items():
        if len(set(values)) != 1:
            raise _not_a_gpt2(f"its layers differ in {key}")
    outdated = {*_ALIASES, *_CHOICES, "n_inner"}
    return {
        "bos_token_id": None,
        "eos_token_id": None,
        **{key: value for key, value in model.config.items() if key not in outdated},
        **{key: values[0] for key, values in by_layer.items()},
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": vocab,
        "n_positions": context,
        "n_embd": width,
        "n_layer": len(blocks),
        "tie_word_embeddings": model.lm_head is None or model.lm_head.weight is model.wte.weight,
    }
