"""Tiny random models of Llama's family, in folders that transformers writes."""

import json

import numpy as np
import tokenizers
import torch
import transformers

import eingrad as eg

TEXT = "Où est le café? It is here.\n" * 60
TOKENS = np.random.default_rng(0).integers(48, size=(2, 12))
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}


def write_model(folder, kind="llama", dtype=torch.float32, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # so that norms and biases matter too
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def write_tokenizer(folder):
    """As Llama's does, it opens each text with <s>, and keeps a word's space in its first token."""
    own = tokenizers.SentencePieceBPETokenizer()
    special = ["<unk>", "<s>", "</s>"]
    own.train_from_iterator(
        [TEXT], 48, special_tokens=special, initial_alphabet=["\n"], show_progress=False
    )
    own.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(own.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{{ messages[0].content }}!",
    ).save_pretrained(folder)
    return folder


def edit(path, changes):
    """Change a JSON file. A value of ... is left out."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in content.items() if x is not ...}))


def theirs(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_logits_of(folder, model, tokens=TOKENS):
    expected = theirs(folder)(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(eg.jit(model)(tokens), expected, rtol=0, atol=1e-3)
    return expected


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
