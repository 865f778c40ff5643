"""Finds the class of a pretrained model by its config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import ArgumentError
from .gpt import GPT
from .language_model import LanguageModel
from .llama import Llama

_CLASSES = {kind: model for model in (GPT, Llama) for kind in model.model_types}


def class_for(config: Mapping[str, Any]) -> type[LanguageModel]:
    kind = config.get("model_type", "gpt2")  # which the oldest configs do not say
    if not isinstance(kind, str) or kind not in _CLASSES:
        raise ArgumentError(
            f"eingrad has no model of model_type {kind!r}, but only {', '.join(_CLASSES)}"
        )
    return _CLASSES[kind]
