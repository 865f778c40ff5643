"""The GPT-2 family in Hugging Face's format, read and written with no PyTorch."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..dsl.errors import ArgumentError, Error, FileError, first_line
from ..dsl.extras import require
from ..dsl.files import write_atomically
from ..dsl.primitives import Array
from .gpt import GPT
from .normalization import LayerNorm

Source = str | os.PathLike[str]
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"

_APPROXIMATIONS = {
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu_fast": "tanh",
    "gelu": "none",
}
_FIXED = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_TRANSPOSED = re.compile(r"\.c_\w+\.weight$")  # stored as (inputs, outputs)
_MASKS = re.compile(r"\.attn\.(masked_)?bias$")
_CHUNK = 1 << 16
_WORD_END = re.compile(r"(?<=\S)\s")


def file_of(source: Source, name: str) -> Path:
    """From a folder, or from the hub's model of that name."""
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise FileError(f"{source} has no {name}")
        return Path(source, name)
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(str(source), name))
    except Exception as error:  # of the hub, or of its HTTP library
        reason = first_line(error)
        raise FileError(
            f"{source} is not a folder, and the hub did not give its {name}: {reason}"
        ) from error


def read_config(source: Source) -> dict[str, Any]:
    path = file_of(source, CONFIG)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise FileError(f"{path} is damaged") from error


def from_config(config: Mapping[str, Any], dropout: float | None = None) -> GPT:
    """With random weights. What the config leaves out has transformers' default."""
    width, activation = config.get("n_embd", 768), config.get("activation_function", "gelu_new")
    unsupported = [
        f"{key} {config[key]!r}" for key, value in _FIXED.items() if config.get(key, value) != value
    ]
    unsupported += [f"the activation {activation!r}"] * (activation not in _APPROXIMATIONS)
    unsupported += [f"n_inner {config.get('n_inner')}"] * (
        config.get("n_inner") not in (None, 4 * width)
    )
    if unsupported:
        raise ArgumentError(
            f"nn.GPT is a GPT-2, and cannot have {unsupported[0]}; try eg.from_torch"
        )
    model = GPT(
        config.get("vocab_size", 50257),
        config.get("n_positions", 1024),
        width,
        config.get("n_head", 12),
        config.get("n_layer", 12),
        bias=True,
        tie=config.get("tie_word_embeddings", True),
        approximate=_APPROXIMATIONS[activation],
    )
    for module in model.modules():
        if isinstance(module, LayerNorm):
            module.eps = config.get("layer_norm_epsilon", 1e-5)
    for key, layers in _dropouts(model).items():
        for layer in layers:
            layer.p = config.get(key, 0.1) if dropout is None else dropout
    model.config = dict(config)
    return model


def _dropouts(model: GPT) -> dict[str, list[Any]]:
    blocks: list[Any] = list(model.h)
    return {
        "embd_pdrop": [model.drop],
        "attn_pdrop": [block.attn.attn_dropout for block in blocks],
        "resid_pdrop": [
            layer for block in blocks for layer in (block.attn.resid_dropout, block.mlp.dropout)
        ],
    }


def load(source: Source, dropout: float | None = None) -> GPT:
    model, path = from_config(read_config(source), dropout), file_of(source, WEIGHTS)
    own, loaded = model.state_dict(), set()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118
                name = key.removeprefix("transformer.")
                if _MASKS.search(name) or (name == "lm_head.weight" and model.lm_head is None):
                    continue
                weights = (
                    file.get_tensor(key).T if _TRANSPOSED.search(name) else file.get_tensor(key)
                )
                if name not in own or own[name].shape != weights.shape:
                    raise FileError(f"its {key} has no place in the model that {CONFIG} describes")
                own[name].assign(weights)
                loaded.add(name)
        if missing := own.keys() - loaded:
            raise FileError(f"it lacks {min(missing)}")
    except (Error, safetensors.SafetensorError) as error:
        raise FileError(f"cannot load {path}: {getattr(error, 'message', error)}") from error
    return model.eval()


def config_of(model: GPT) -> dict[str, Any]:
    if not model.takes_cache:
        raise ArgumentError("a GPT with your own attention is not a GPT-2; use eg.save_checkpoint")
    block: Any = model.h[0]
    config = {"bos_token_id": None, "eos_token_id": None} | model.config | _FIXED
    config |= {key: layers[0].p for key, layers in _dropouts(model).items()}
    config |= {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": model.vocab,
        "n_positions": model.context,
        "n_embd": model.wte.weight.shape[1],
        "n_head": block.attn.heads,
        "n_layer": len(model.h),
        "activation_function": "gelu_new" if block.mlp.approximate == "tanh" else "gelu",
        "layer_norm_epsilon": model.ln_f.eps,
        "tie_word_embeddings": model.lm_head is None,
        "dtype": str(model.wte.weight.dtype),
    }
    config.pop("torch_dtype", None)
    return config


def save(model: GPT, folder: Source) -> None:
    config, arrays = config_of(model), {}
    for name, x in model.state_dict().items():
        key = name if name.startswith("lm_head") else f"transformer.{name}"
        arrays[key] = np.ascontiguousarray(x.numpy().T) if _TRANSPOSED.search(name) else x.numpy()
        if re.search(r"(\.c_\w+|ln_\w)\.weight$", name):  # a GPT-2 always has biases
            arrays[key.replace("weight", "bias")] = np.zeros(len(x), x.dtype.numpy)
    _write(folder, WEIGHTS, safetensors.numpy.save(arrays, {"format": "pt"}))
    _write(folder, CONFIG, json.dumps(config, indent=2).encode())


def _write(folder: Source, name: str, content: bytes) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, name), content)
    except OSError as error:
        raise FileError(f"cannot write {Path(folder, name)}: {error.strerror}") from error


class Tokenizer:
    """A pretrained model's own, from its `tokenizer.json`."""

    def __init__(self, path: Source) -> None:
        self._library = require("tokenizers", "pretrained")
        try:
            self._tokenizer = self._library.Tokenizer.from_file(os.fspath(path))
        except Exception as error:  # it raises nothing more specific
            raise FileError(f"{path} is missing, damaged, or not a tokenizer") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @classmethod
    def from_pretrained(cls, source: Source) -> Tokenizer:
        return cls(file_of(source, TOKENIZER))

    def save_pretrained(self, folder: Source) -> None:
        _write(folder, TOKENIZER, self._tokenizer.to_str().encode())

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, text: str) -> Array:
        # In pieces, as the library takes a hundred times a text's size. No token spans a word's end.
        dtype, pieces, start = np.min_scalar_type(self.size), [], 0
        while start < len(text):
            cut = _WORD_END.search(text, start + _CHUNK, start + 16 * _CHUNK)
            end = cut.start() if cut else start + 16 * _CHUNK
            pieces.append(
                np.array(
                    self._tokenizer.encode(text[start:end], add_special_tokens=False).ids, dtype
                )
            )
            start = end
        return np.concatenate([np.empty(0, dtype), *pieces])

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it comes. One character can take several tokens."""
        decoder = self._library.decoders.DecodeStream(skip_special_tokens=False)
        return (decoder.step(self._tokenizer, token) or "" for token in tokens)
