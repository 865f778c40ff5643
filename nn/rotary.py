"""Rotary positions (Su et al.), and the ways to stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import FLOAT32, DType
from ..dsl.ir.primitives import Array
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import compute
from ..tracing.tensor import Tensor, tensor

TRAINED_CONTEXT = "original_max_position_embeddings"
# For each rope_type, the parameters that it needs, and those that it may have.
_PARAMETERS = {
    "default": ("", ""),
    "linear": ("factor", ""),
    "dynamic": ("factor", ""),
    "llama3": ("factor low_freq_factor high_freq_factor", ""),
    "yarn": ("", "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
}
_ALWAYS_KNOWN = ("rope_type", "type", "rope_theta", "partial_rotary_factor", TRAINED_CONTEXT)
_MAY_BE_ZERO = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # which means the default


@dataclass(frozen=True)
class Rotary:
    """Says by how much each pair of a head's features is turned at each position.

    The frequencies are no buffer, which `model.to(eg.bfloat16)` would round.
    """

    frequencies: tuple[float, ...]  # radians for each position
    amplitude: float = 1.0
    dynamic: tuple[float, int] | None = None  # a factor that slows them beyond a context

    @classmethod
    def of(cls, parameters: Mapping[str, Any], head_size: int, context: int) -> Rotary:
        """Follow transformers' `rope_parameters`, or raise."""
        kind, given = _checked(parameters)
        theta, trained = given["rope_theta"], given.get(TRAINED_CONTEXT, context)
        factor, amplitude = given.get("factor", context / trained), 1.0
        # Rounded as in the models' training, since a far position magnifies the last bit.
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        slowed: Array | float = 1.0 if kind == "linear" else 0.0  # each frequency's share that is
        if kind == "llama3":
            turns = trained * plain / (2 * math.pi)
            slowed = 1 - _ramp(turns, given["low_freq_factor"], given["high_freq_factor"])
        elif kind == "yarn":
            slowed = _yarn_shares(given, head_size, trained)
            amplitude = given.get("attention_factor") or _yarn_amplitude(given, factor)
        frequencies = np.float32(slowed) * (plain / factor) + np.float32(1 - slowed) * plain
        dynamic = (factor, context) if kind == "dynamic" else None
        return cls(tuple(frequencies.tolist()), amplitude, dynamic)

    def turns(self, start: Tensor | int, count: int, dtype: DType) -> tuple[Tensor, Tensor]:
        """Give the cosines and sines, (position, pair), of `count` positions from `start` on."""
        frequencies, pairs = tensor(self.frequencies), len(self.frequencies)
        positions = (ops.arange(count) + start).to(FLOAT32)
        if self.dynamic:
            factor, context = self.dynamic
            growth = 1 + factor * ((positions[-1] + 1) / context - 1).clamp(min=0)
            frequencies = frequencies / growth ** (ops.arange(pairs) / max(pairs - 1, 1))
        angles = (positions[:, None] * frequencies).to(dtype)
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


@op
def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn (..., position, head, feature). A feature's partner is half a head away."""
    halves = x.unflatten(-1, (2, x.shape[-1] // 2))

    def element(*b: Scalar, t: Scalar, h: Scalar, half: Scalar, k: Scalar) -> Scalar:
        partner = halves[*b, t, h, 1 - half, k] * (2 * half - 1)
        return (halves[*b, t, h, half, k] * cos[t, k] + partner * sin[t, k]).to(x.dtype)

    return compute(element, halves.shape).flatten(-2)


def _checked(parameters: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in _PARAMETERS:
        raise ArgumentError(
            f"nn.Llama cannot have rope_type {kind!r}, but only {', '.join(_PARAMETERS)}"
        )
    needed, optional = (names.split() for names in _PARAMETERS[kind])
    if unknown := sorted(given.keys() - {*needed, *optional, *_ALWAYS_KNOWN}):
        raise ArgumentError(f"nn.Llama cannot follow {unknown[0]} with rope_type {kind!r}")
    if missing := [key for key in ("rope_theta", *needed) if key not in given]:
        raise ArgumentError(f"rope_type {kind!r} needs a {missing[0]}")
    for key, value in given.items():
        if key not in ("rope_type", "type") and not _is_valid(key, value):
            raise ArgumentError(f"nn.Llama cannot have the rotary {key} {value!r}")
    return kind, given


def _is_valid(key: str, value: Any) -> bool:
    if key == "truncate":
        return type(value) is bool
    if type(value) not in (int, float) or not math.isfinite(value):
        return False
    if key == "partial_rotary_factor":
        return bool(value == 1)
    return bool(value >= 0 if key in _MAY_BE_ZERO else value > (key == "rope_theta"))


def _ramp(x: Array, start: float, end: float) -> Array:
    """Rise from 0 at `start` to 1 at `end`, or at once if they are the same."""
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)


def _yarn_shares(given: Mapping[str, Any], head_size: int, trained: int) -> Array:
    """YaRN (Peng et al.) slows the pairs that made few turns in training, and keeps the fast ones."""

    def pair_with(turns: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), given["rope_theta"])

    fast, slow = pair_with(given.get("beta_fast") or 32), pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    pairs = np.arange(head_size // 2, dtype=np.float32)
    return _ramp(pairs, max(fast, 0), min(slow, head_size - 1))


def _yarn_amplitude(given: Mapping[str, Any], factor: float) -> float:
    gain = 0.1 * math.log(max(factor, 1))
    own, common = given.get("mscale"), given.get("mscale_all_dim")
    return float((1 + gain * own) / (1 + gain * common)) if own and common else 1 + gain
