"""A GPT-2's weights as transformers names and stores them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.errors import FileError
from ..dsl.ir.primitives import Array
from ..tracing.tensor import Tensor
from .gpt2_config import not_a_gpt2
from .pretrained import CONFIG

HEAD = "lm_head.weight"
_TRANSPOSED = re.compile(r"\.c_\w+\.weight$")  # These are stored as (inputs, outputs).
_MASKS = re.compile(r"h\.\d+\.attn\.(masked_)?bias")


def keys_by_name(file: Any) -> dict[str, str]:
    """Find the key of each stored weight, by our name for it."""
    keys: dict[str, str] = {}
    for key in file.keys():  # noqa: SIM118
        name = key.removeprefix("transformer.")
        if _MASKS.fullmatch(name):
            if not _is_causal(file.get_tensor(key)):
                raise FileError(f"its {key} is not that of causal attention")
        elif file.get_slice(key).get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise FileError(f"its {key} is of type {file.get_slice(key).get_dtype()}")
        elif keys.setdefault(name, key) != key:
            raise FileError(f"it has both {key} and {keys[name]}")
    return keys


def _is_causal(mask: Array) -> bool:
    """Older files store each layer's mask, and the very low score that it leaves."""
    if mask.ndim < 2:
        return bool((mask.astype(np.float32) < -9000).all())
    return bool(((mask != 0) == np.tril(np.ones(mask.shape[-2:], bool))).all())


def drop_tied_head(file: Any, keys: dict[str, str]) -> bool:
    """Take the output layer out of `keys` if it is the embedding, and say whether the two are one."""
    head = keys.get(HEAD)
    if head is not None:
        embedding = keys.setdefault("wte.weight", head)
        if not np.array_equal(file.get_tensor(head), file.get_tensor(embedding)):
            return False
        del keys[HEAD]
    return True


def fill(own: Mapping[str, Tensor], file: Any, keys: Mapping[str, str]) -> None:
    """Copy the stored weights into a model's `state_dict`, one at a time to save memory."""
    for name, key in keys.items():
        weights = file.get_tensor(key).T if _TRANSPOSED.search(name) else file.get_tensor(key)
        if name not in own or own[name].shape != weights.shape:
            raise FileError(f"its {key} has no place in the model that {CONFIG} describes")
        own[name].assign(weights)
    if missing := own.keys() - keys.keys():
        raise FileError(f"it lacks {min(missing)}")


def as_stored(own: Mapping[str, Tensor]) -> dict[str, Array]:
    """Give a model's `state_dict` the keys and the layout that transformers expects."""
    arrays = {}
    for name, x in own.items():
        key = name if name == HEAD else f"transformer.{name}"
        arrays[key] = np.ascontiguousarray(x.numpy().T) if _TRANSPOSED.search(name) else x.numpy()
        if re.search(r"(\.c_\w+|ln_\w)\.weight$", name):  # A GPT-2 always has biases.
            arrays.setdefault(key.replace("weight", "bias"), np.zeros(len(x), x.dtype.numpy))
    return arrays


def require_standard(
    own: Mapping[str, Tensor], vocab: int, context: int, width: int, depth: int, has_head: bool
) -> None:
    """Raise unless a `state_dict` has just the tensors of a GPT-2 of these sizes."""
    shapes = {"wte": (vocab, width), "wpe": (context, width), "lm_head": (vocab, width)}
    layers = {"ln_1": (width,), "ln_2": (width,)}
    layers_2d = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    layers_2d |= {"mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    biased: dict[str, tuple[int, ...]] = {"ln_f": (width,)} | {
        f"h.{k}.{name}": shape
        for k in range(depth)
        for name, shape in (*layers.items(), *layers_2d.items())
    }
    weights = {f"{name}.weight": shape for name, shape in (*shapes.items(), *biased.items())}
    allowed = weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    for name, x in own.items():
        if allowed.get(name) != x.shape:
            raise not_a_gpt2(f"it has {name}, of shape {x.shape}")
    if missing := weights.keys() - own.keys() - (set() if has_head else {HEAD}):
        raise not_a_gpt2(f"it lacks {min(missing)}")
