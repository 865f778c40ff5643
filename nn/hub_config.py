"""What any model's `config.json` may hold, and the refusal of whatever we would not follow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..base.errors import ArgumentError

_FLOATS = [None, "float32", "float16", "bfloat16", "float64"]
CHOICES: dict[str, list[Any]] = {
    "dtype": _FLOATS,
    "torch_dtype": _FLOATS,
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "is_causal": [True],
    "pruned_heads": [{}, None],
    "torchscript": [False],  # which unties the output layer
}
# These say nothing of the logits, and are kept to be saved again.
_NOTES = """
    _name_or_path architectures transformers_version transformers.js_config
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    tokenizer_class prefix task_specific_params finetuning_task problem_type
    id2label label2id num_labels _num_labels
    use_cache output_past output_attentions output_hidden_states return_dict is_decoder
    gradient_checkpointing chunk_size_feed_forward use_bfloat16 tf_legacy_loss
    attn_implementation _attn_implementation _attn_implementation_autoset _commit_hash
    cross_attention_hidden_size tie_encoder_decoder
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores eos_token_ids
    return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
"""


def require_followed(
    model: str, config: Mapping[str, Any], choices: Mapping[str, list[Any]], others: Iterable[str]
) -> None:
    """Raise for a value that is not among its key's `choices`, and for a key that is not known."""
    for key in sorted(choices, key=lambda key: key != "model_type"):  # which explains the rest
        if key in config and config[key] not in choices[key]:
            raise ArgumentError(f"{model} cannot have {key} {config[key]!r}; try eg.from_torch")
    if unknown := sorted(config.keys() - {*choices, *others, *_NOTES.split()}):
        raise ArgumentError(
            f"{model} cannot follow {', '.join(unknown)}; remove from config.json what does not "
            "change the model, or try eg.from_torch"
        )
