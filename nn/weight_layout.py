"""How transformers names and lays out a language model's weights, and the copying to and from ours."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from ..base.errors import FileError
from ..dsl.ir.dtypes import FLOAT32, FLOAT64, DType
from ..dsl.ir.primitives import Array
from ..tracing.tensor import Tensor, memory_of
from .pretrained import CONFIG
from .shards import Stored

HEAD = "lm_head.weight"
FLOATS = {"F16": DType.float16, "BF16": DType.bfloat16, "F32": FLOAT32, "F64": FLOAT64}


def widest(dtypes: Iterable[DType]) -> DType:
    """Choose the narrowest type that holds the floats of all these exactly."""
    kinds = set(dtypes)
    return kinds.pop() if len(kinds) == 1 else FLOAT64 if FLOAT64 in kinds else FLOAT32


class Layout:
    """Our name for a weight is transformers' key without the `prefix`."""

    prefix: str
    embedding: str

    def is_transposed(self, name: str) -> bool:
        return False

    def is_derived(self, name: str, stored: Stored) -> bool:
        """Say whether this is no weight, but something that older files hold and we compute."""
        return False

    def may_lack(self, name: str) -> bool:
        """Say whether our model can do without this weight, which is then saved as zeros."""
        return False

    def by_name(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """Find the stored weights, by our names for them."""
        weights: dict[str, Stored] = {}
        for key, stored in tensors.items():
            name = key.removeprefix(self.prefix)
            if self.is_derived(name, stored):
                continue
            if stored.code not in FLOATS:
                raise _refusal(stored, f"is of type {stored.code}")
            if weights.setdefault(name, stored) is not stored:
                raise FileError(f"{stored.path.parent} has both {key} and {weights[name].key}")
        return weights

    def drop_tied_head(self, weights: dict[str, Stored]) -> bool:
        """Take the output layer out if it is the embedding, and say whether the two are one."""
        if head := weights.get(HEAD):
            embedding = weights.setdefault(self.embedding, head)
            if embedding is not head and not np.array_equal(head.read(), embedding.read()):
                return False
            del weights[HEAD]
        return True

    def fill(self, own: Mapping[str, Tensor], weights: Mapping[str, Stored], source: str) -> None:
        """Copy the stored weights into a blank model's `state_dict`, one at a time to save memory."""
        for name, stored in weights.items():
            if name not in own:
                raise _refusal(stored, f"has no place in the model that {CONFIG} describes")
            if stored.shape != (shape := self.shape(name, own[name])):
                raise _refusal(
                    stored, f"of shape {stored.shape} has no place, as {CONFIG} asks for {shape}"
                )
        if missing := own.keys() - weights.keys():
            raise FileError(f"cannot load {source}: it lacks {min(missing)}")
        for name, stored in weights.items():
            self.array(name, own[name])[...] = stored.read()  # which converts with no further copy

    def key(self, name: str) -> str:
        return name if name == HEAD else self.prefix + name

    def shape(self, name: str, weight: Tensor) -> tuple[int, ...]:
        return weight.shape[::-1] if self.is_transposed(name) else weight.shape

    def array(self, name: str, weight: Tensor) -> Array:
        """Give the elements as they are stored. On the CPU, that is the weight's own memory."""
        return memory_of(weight).T if self.is_transposed(name) else memory_of(weight)


def _refusal(stored: Stored, reason: str) -> FileError:
    return FileError(f"cannot load {stored.path}: its {stored.key} {reason}")
