"""Tiny configurations of transformers' architectures, each with a batch to train on."""

import torch
import transformers

VOCABULARY = 97
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
ENCODER = {key: DECODER[key] for key in DECODER if key not in ("num_key_value_heads", "head_dim")}
VISION = {key: ENCODER[key] for key in ENCODER if key.startswith(("hidden", "inter", "num"))}
IMAGE = {"image_size": 16, "patch_size": 4}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    **{f"{side}coder_layers": 2 for side in ("en", "de")},
    **{f"{side}coder_attention_heads": 4 for side in ("en", "de")},
    **{f"{side}coder_ffn_dim": 48 for side in ("en", "de")},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
}
WAVES = VISION | {
    "vocab_size": VOCABULARY,
    "conv_dim": (8, 8),
    "conv_kernel": (6, 3),
    "conv_stride": (4, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
    "classifier_proj_size": 8,
}
EXPERTS = {"num_experts_per_tok": 2}
STATES = {"vocab_size": VOCABULARY, "hidden_size": 32, "state_size": 4, "num_hidden_layers": 2}


def tokens(rows=3, length=12):
    return torch.randint(3, VOCABULARY, (rows, length))


def text():
    ids, mask = tokens(), torch.ones(3, 12, dtype=torch.int64)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}


def sentences():
    return text() | {"labels": torch.tensor([0, 1, 1])}


def pairs():
    return text() | {"labels": tokens(3, 7)}


def images(size=16):
    return {"pixel_values": torch.randn(3, 3, size, size), "labels": torch.tensor([0, 1, 1])}


def larger_images():
    return images(32)


def waves():
    return {"input_values": torch.randn(3, 120), "labels": torch.tensor([0, 1, 1])}


def speech():
    return {"input_features": torch.randn(3, 8, 20), "labels": tokens(3, 7)}


def spectra():
    return {"input_values": torch.randn(3, 20, 12), "labels": torch.tensor([0, 1, 1])}


def captions():
    return {"input_ids": tokens(), "pixel_values": images()["pixel_values"], "return_loss": True}


# fmt: off
ARCHITECTURES = {
    # Text
    "BertForMaskedLM": (ENCODER, text),
    "RobertaForSequenceClassification": (ENCODER, sentences),
    "DistilBertForSequenceClassification": ({"vocab_size": VOCABULARY, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}, sentences),
    "AlbertForMaskedLM": (ENCODER | {"embedding_size": 16}, text),
    "DebertaV2ForMaskedLM": (ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}, text),
    "ModernBertForMaskedLM": (ENCODER | {"local_attention": 4, "global_attn_every_n_layers": 2}, text),
    "GPT2LMHeadModel": ({"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4}, text),
    "GPTNeoXForCausalLM": (ENCODER, text),
    "OPTForCausalLM": (ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}, text),
    "BloomForCausalLM": ({"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 2, "n_head": 4}, text),
    "LlamaForCausalLM": (DECODER, text),
    "MistralForCausalLM": (DECODER | {"sliding_window": 5}, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER | {"sliding_window": 5}, text),
    "Phi3ForCausalLM": (DECODER, text),
    "T5ForConditionalGeneration": ({"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}, pairs),
    "BartForConditionalGeneration": (BART, pairs),
    # Vision
    "ViTForImageClassification": (VISION | IMAGE, images),
    "BeitForImageClassification": (VISION | IMAGE | {"use_relative_position_bias": True}, images),
    "Dinov2ForImageClassification": (VISION | IMAGE, images),
    "SwinForImageClassification": ({"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}, larger_images),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}, larger_images),
    "ConvNextForImageClassification": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2], "layer_scale_init_value": 0.5}, larger_images),
    "SegformerForImageClassification": ({"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}, larger_images),
    "CLIPModel": ({"text_config": ENCODER, "vision_config": VISION | IMAGE, "projection_dim": 16}, captions),
    # Audio
    "Wav2Vec2ForSequenceClassification": (WAVES, waves),
    "WhisperForConditionalGeneration": (BART | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}, speech),
    "ASTForAudioClassification": (VISION | {"patch_size": 4, "frequency_stride": 3, "time_stride": 3, "max_length": 20, "num_mel_bins": 12}, spectra),
    # Experts
    "MixtralForCausalLM": (DECODER | EXPERTS | {"num_local_experts": 4, "output_router_logits": True}, text),
    "Qwen3MoeForCausalLM": (DECODER | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}, text),
    "Llama4ForCausalLM": (DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 48}, text),
    # State spaces
    "MambaForCausalLM": (STATES, text),
    "Mamba2ForCausalLM": (STATES | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}, text),
}
# fmt: on


def without_randomness(config):
    """Dropout draws other numbers than PyTorch's."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            without_randomness(value)
        elif "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def build(name, **changes):
    """A model in training mode, and the function that makes its batches."""
    kind, (settings, batch) = getattr(transformers, name), ARCHITECTURES[name]
    torch.manual_seed(0)
    return kind(without_randomness(kind.config_class(**settings | changes))).train(), batch
