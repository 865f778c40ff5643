"""A GPT-2's weights as transformers names and stores them."""

from __future__ import annotations

import re

import numpy as np

from ..base.errors import FileError
from ..dsl.ir.primitives import Array
from .shards import Stored
from .weight_layout import Layout

_TRANSPOSED = re.compile(r"\.c_\w+\.weight$")  # These are stored as (inputs, outputs).
_MASKS = re.compile(r"h\.\d+\.attn\.(masked_)?bias")


class Gpt2Layout(Layout):
    prefix, embedding = "transformer.", "wte.weight"

    def is_transposed(self, name: str) -> bool:
        return bool(_TRANSPOSED.search(name))

    def is_derived(self, name: str, stored: Stored) -> bool:
        is_mask = bool(_MASKS.fullmatch(name))
        if is_mask and not _is_causal(stored.read()):
            raise FileError(f"{stored.key} in {stored.path} is not that of causal attention")
        return is_mask

    def may_lack(self, name: str) -> bool:
        return name.endswith(".bias")  # A GPT-2 always has biases.


def _is_causal(mask: Array) -> bool:
    """Older files store each layer's mask, and the very low score that it leaves."""
    if mask.ndim < 2:
        return bool((mask.astype(np.float32) < -9000).all())
    return bool(((mask != 0) == np.tril(np.ones(mask.shape[-2:], bool))).all())
