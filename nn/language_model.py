"""What `GPT` and `Llama` share: loading and saving as transformers does, and the output layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from .. import ops
from ..base.errors import ArgumentError, DTypeError
from ..dsl.ir.dtypes import FLOAT32, DType, as_dtype
from ..dsl.ir.primitives import Array
from ..tracing.tensor import Tensor
from . import pretrained, shards
from .layers import Embedding, Linear, blank_parameters, fills_parameters
from .lora import adapters_aside, merged_weight
from .module import Module
from .pretrained import CONFIG, GENERATION_CONFIG, Source
from .weight_layout import FLOATS, HEAD, Layout, widest

_TIE = "tie_word_embeddings"


class LanguageModel(Module):
    """A model from tokens to logits that transformers has too, and that a `config.json` describes."""

    model_types: ClassVar[tuple[str, ...]]
    widens_weights: ClassVar[bool] = False  # it computes in float32 with weights of a half type
    _layout: ClassVar[Layout]

    vocab: int
    context: int
    takes_cache: bool
    lm_head: Module | None  # None if the output layer is the embedding
    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None  # a pretrained model's, to be saved with it

    @staticmethod
    def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
        """Give a config in its standard form, or raise for a setting that would not be followed."""
        raise NotImplementedError

    @staticmethod
    def _built(config: Mapping[str, Any], dropout: float | None) -> Any:
        raise NotImplementedError

    def _described(self) -> dict[str, Any]:
        """Give the config with the model's present sizes and settings."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: Mapping[str, Any], dropout: float | None = None) -> Self:
        """Build a model with random weights, from what a `config.json` holds."""
        model: Self = cls._built(cls._checked(config), dropout)
        return model.to(_type_in(config).working)

    @classmethod
    def blank(
        cls, config: Mapping[str, Any], dtype: DType | None = None, dropout: float | None = None
    ) -> Self:
        """Build a model whose weights are yet to be loaded, by default in at least float32."""
        with blank_parameters(dtype or _type_in(config).working):
            model: Self = cls._built(config, dropout)
        return model

    @classmethod
    def from_pretrained(
        cls, source: Source, dropout: float | None = None, *, dtype: object = None
    ) -> Self:
        """Load a model from a folder or from the Hugging Face hub, in evaluation mode.

        `dropout` replaces all of its dropout probabilities. Weights of a half type become float32,
        unless `dtype` names another type, or is "auto" for the one that they are stored in.

        >>> nn.GPT(vocab=10, context=8, width=4, heads=2, layers=1).save_pretrained("tiny")
        >>> nn.GPT.from_pretrained("tiny").context
        8
        """
        config, layout = cls._checked(pretrained.read_config(source)), cls._layout
        generation_config = pretrained.read_generation_config(source)
        weights = layout.by_name(shards.stored_tensors(source))
        if config.get(_TIE, True) and not layout.drop_tied_head(weights):
            config[_TIE] = False  # As in transformers, the stored weights overrule the config.
        kind: DType | None
        if isinstance(dtype, str) and dtype == "auto":
            kind = widest(FLOATS[stored.code] for stored in weights.values())
        else:
            kind = None if dtype is None else as_dtype(dtype)
        if kind and not kind.is_floating_point:
            raise DTypeError(f"a model's weights are floats, and cannot be {kind}")
        model = cls.blank(config, kind, dropout)
        layout.fill(model.state_dict(keep_vars=True), weights, str(source))
        model.generation_config = generation_config
        return model.eval()

    def save_pretrained(self, folder: Source, *, max_shard_size: int | str = "50GB") -> None:
        """Write the model as a folder that transformers loads: all of it, or on an error none.

        Adapters are merged into the weights that are written, which are then at least float32.
        """
        config, layout = self.to_config(), self._layout
        with adapters_aside(self) as adapters:
            own = self.state_dict(keep_vars=True)
        if adapters:
            config["dtype"] = str(_type_in(config).working)
        expected = self.blank(config).state_dict(keep_vars=True)
        names = {layout.key(name): name for name in expected}

        def array_of(key: str) -> Array:
            name = names[key]
            if name not in own:
                return np.zeros(expected[name].shape)
            adapter = adapters.get(name.removesuffix(".weight"))
            return layout.array(name, merged_weight(adapter) if adapter else own[name])

        shapes = {key: layout.shape(name, expected[name]) for key, name in names.items()}
        files = shards.as_files(shapes, _type_in(config), array_of, max_shard_size)
        if self.generation_config:
            files[GENERATION_CONFIG] = pretrained.as_json(self.generation_config)
        files[CONFIG] = pretrained.as_json(config)
        pretrained.save(folder, files, model_files(folder))

    def to_config(self) -> dict[str, Any]:
        """Describe the model as a `config.json` does. Raise if it has changes that no config can say."""
        with adapters_aside(self) as adapters:
            own, embedding = self.state_dict(keep_vars=True), self._layout.embedding
            try:
                config = self._described()
            except AttributeError as error:
                raise cannot_save(f"a part of it is your own ({error})") from error
            has_head = self.lm_head is not None
            is_shared = own.get(HEAD) is own.get(embedding) and "lm_head" not in adapters
            config.pop("torch_dtype", None)
            config["dtype"] = str(widest(x.dtype for x in own.values()))
            self._require_like(self.blank(config | {_TIE: not has_head}))
        return config | {_TIE: is_shared or not has_head}

    def _require_like(self, standard: Self) -> None:
        """Raise if the user has added a module or a tensor, or changed what one computes."""
        parts = dict(standard.named_modules())
        for name, module in self.named_modules():
            if name not in parts or not _computes_like(module, parts[name]):
                raise cannot_save(f"{name or 'its forward'} is your own")
        own, expected = self.state_dict(keep_vars=True), standard.state_dict(keep_vars=True)
        for name, x in own.items():
            if name not in expected or expected[name].shape != x.shape:
                raise cannot_save(f"it has {name}, of shape {x.shape}")
        if missing := [k for k in expected if k not in own and not self._layout.may_lack(k)]:
            raise cannot_save(f"it lacks {min(missing)}")

    @property
    def eos_token_ids(self) -> list[int]:
        """The tokens that end a text, as its generation config or else its config has them."""
        key = "eos_token_id"
        given = (self.generation_config or {}).get(key, self.config.get(key))
        return [x for x in (given if isinstance(given, list) else [given]) if type(x) is int]

    def _logits(self, x: Tensor, embedding: Embedding) -> Tensor:
        if self.lm_head is None:
            return ops.linear(x, widened(embedding.weight, x))
        logits: Tensor = self.lm_head(x)
        return logits


def _computes_like(module: Module, standard: Module) -> bool:
    forward = getattr(module.forward, "__func__", None)
    is_linear = isinstance(standard, Linear) and forward is Linear.forward
    return is_linear or forward is type(standard).forward


def widened(weight: Tensor, x: Tensor) -> Tensor:
    """Convert a weight of a half type for a product with float32. That happens in registers."""
    return weight.to(x.dtype) if weight.dtype is not x.dtype is FLOAT32 else weight


def _type_in(config: Mapping[str, Any]) -> DType:
    return as_dtype(config.get("dtype") or config.get("torch_dtype") or FLOAT32)


def model_files(folder: Source) -> list[str]:
    """Name the files of a folder that `save_pretrained` replaces."""
    return [CONFIG, GENERATION_CONFIG, *shards.weight_files(folder)]


def cannot_save(reason: str) -> ArgumentError:
    return ArgumentError(f"no config.json describes this model: {reason}; use eg.save_checkpoint")


def common_settings(by_layer: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Give each setting's one value, from those that the layers have."""
    for key, values in by_layer.items():
        if len(set(values)) != 1:
            raise cannot_save(f"its layers differ in {key}")
    return {key: values[0] for key, values in by_layer.items()}


def draw_weights(module: Module, std: float) -> None:
    """Give a linear layer or an embedding normal weights, and no bias to begin with."""
    if isinstance(module, Linear | Embedding) and fills_parameters():
        ops.normal_(module.weight, 0.0, std)
        if isinstance(module, Linear) and module.bias is not None:
            module.bias.assign(0)
