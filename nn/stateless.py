"""Modules with nothing to train. Each holds the settings of one function, and applies it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from .. import ops
from ..base.errors import ArgumentError
from ..ops.activations import require_probability
from ..ops.axes import per_axis
from ..runtime.foreign import is_array
from ..tracing.tensor import Tensor
from .module import Module

Value = TypeVar("Value")
_INPLACE = inspect.Parameter("inplace", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)


class Applies(Module):
    """Its arguments and attributes are the function's parameters, after the first `tensors`.

    `last` moves some to the end, and `in_place` adds `inplace`, to match PyTorch's modules.
    """

    _function: ClassVar[Callable[..., Tensor]]
    _settings: ClassVar[inspect.Signature]

    def __init_subclass__(
        cls,
        function: Callable[..., Any] | None = None,
        tensors: int = 1,
        in_place: bool = False,
        last: Sequence[str] = (),
    ) -> None:
        if function is not None:
            parameters = list(inspect.signature(inspect.unwrap(function)).parameters.values())[
                tensors:
            ]
            parameters.sort(key=lambda parameter: parameter.name in last)
            cls._function = staticmethod(function)
            cls._settings = inspect.Signature(parameters + [_INPLACE] * in_place)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            settings = self._settings.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{type(self).__name__} takes ({', '.join(self._settings.parameters)}): {error}"
            ) from None
        settings.apply_defaults()
        for name, value in settings.arguments.items():
            (self.register_buffer if is_array(value) else self.__setattr__)(name, value)

    def forward(self, *tensors: Any) -> Tensor:
        return type(self)._function(
            *tensors, **{name: getattr(self, name) for name in self._settings.parameters}
        )


# fmt: off
class ReLU(Applies, function=ops.relu, in_place=True):
    """Replaces negative elements with zero."""
class ReLU6(Applies, function=ops.relu6, in_place=True):
    """Clamps each element to the range from 0 to 6."""
class LeakyReLU(Applies, function=ops.leaky_relu, in_place=True):
    """Multiplies negative elements by `negative_slope`."""
class ELU(Applies, function=ops.elu, in_place=True):
    """Replaces each negative `x` with `alpha * (exp(x) - 1)`."""
class SELU(Applies, function=ops.selu, in_place=True):
    """Applies an ELU that is scaled to keep a mean of 0 and a variance of 1."""
class SiLU(Applies, function=ops.silu, in_place=True):
    """Computes `x * sigmoid(x)`."""
class Mish(Applies, function=ops.mish, in_place=True):
    """Computes `x * tanh(softplus(x))`."""
class Hardtanh(Applies, function=ops.hardtanh, in_place=True):
    """Clamps each element to the range from `min_val` to `max_val`."""
class Hardsigmoid(Applies, function=ops.hardsigmoid, in_place=True):
    """Computes `relu6(x + 3) / 6`."""
class Hardswish(Applies, function=ops.hardswish, in_place=True):
    """Computes `x * relu6(x + 3) / 6`."""
class GELU(Applies, function=ops.gelu):
    """Multiplies each `x` by the chance that a standard normal draw is below it."""
class GLU(Applies, function=ops.glu):
    """Multiplies the first half of an axis by the sigmoid of the second half."""
class Sigmoid(Applies, function=ops.sigmoid):
    """Computes `1 / (1 + exp(-x))`."""
class LogSigmoid(Applies, function=ops.logsigmoid):
    """Computes `log(sigmoid(x))` without overflow."""
class Tanh(Applies, function=ops.tanh):
    """Computes the hyperbolic tangent of each element."""
class Softplus(Applies, function=ops.softplus):
    """Computes `log(1 + exp(beta * x)) / beta`, a smooth ReLU."""
class Softsign(Applies, function=ops.softsign):
    """Computes `x / (1 + abs(x))`."""
class CELU(Applies, function=ops.celu, in_place=True):
    """Replaces each negative `x` with `alpha * (exp(x / alpha) - 1)`."""
class Threshold(Applies, function=ops.threshold, in_place=True):
    """Replaces elements that are not above `threshold` with `value`."""
class Hardshrink(Applies, function=ops.hardshrink):
    """Zeroes elements that are within `lambd` of zero."""
class Softshrink(Applies, function=ops.softshrink):
    """Moves each element towards zero by `lambd`, but not past it."""
class Tanhshrink(Applies, function=ops.tanhshrink):
    """Computes `x - tanh(x)`."""
class Softmin(Applies, function=ops.softmin):
    """Computes `softmax(-x)` along `dim`."""
class Softmax(Applies, function=ops.softmax):
    """Turns scores into probabilities that sum to 1 along `dim`."""
class LogSoftmax(Applies, function=ops.log_softmax):
    """Turns scores into log-probabilities along `dim`."""

class MaxPool1d(Applies, function=ops.max_pool1d, last=["ceil_mode"]):
    """Takes the largest element of each window over the last axis."""
class MaxPool2d(Applies, function=ops.max_pool2d, last=["ceil_mode"]):
    """Takes the largest element of each window over the last two axes."""
class MaxPool3d(Applies, function=ops.max_pool3d, last=["ceil_mode"]):
    """Takes the largest element of each window over the last three axes."""
class AvgPool1d(Applies, function=ops.avg_pool1d):
    """Takes the mean of each window over the last axis."""
class AvgPool2d(Applies, function=ops.avg_pool2d):
    """Takes the mean of each window over the last two axes."""
class AvgPool3d(Applies, function=ops.avg_pool3d):
    """Takes the mean of each window over the last three axes."""
class AdaptiveMaxPool1d(Applies, function=ops.adaptive_max_pool1d):
    """Resizes the last axis to `output_size`, with the maximum of each window."""
class AdaptiveMaxPool2d(Applies, function=ops.adaptive_max_pool2d):
    """Resizes the last two axes to `output_size`, with the maximum of each window."""
class AdaptiveMaxPool3d(Applies, function=ops.adaptive_max_pool3d):
    """Resizes the last three axes to `output_size`, with the maximum of each window."""
class AdaptiveAvgPool1d(Applies, function=ops.adaptive_avg_pool1d):
    """Resizes the last axis to `output_size`, with the mean of each window."""
class AdaptiveAvgPool2d(Applies, function=ops.adaptive_avg_pool2d):
    """Resizes the last two axes to `output_size`, with the mean of each window."""
class AdaptiveAvgPool3d(Applies, function=ops.adaptive_avg_pool3d):
    """Resizes the last three axes to `output_size`, with the mean of each window."""

class Upsample(Applies, function=ops.interpolate):
    """Resizes the axes after the channels, by interpolation."""
class PixelShuffle(Applies, function=ops.pixel_shuffle):
    """Turns groups of channels into squares of pixels."""
class PixelUnshuffle(Applies, function=ops.pixel_unshuffle):
    """Turns squares of pixels into groups of channels."""
class ChannelShuffle(Applies, function=ops.channel_shuffle):
    """Deals the channels of the groups in turn."""
class Unfold(Applies, function=ops.unfold):
    """Copies each patch of an image into a column."""
class Fold(Applies, function=ops.fold):
    """Adds each column to its patch of an image."""
class CosineSimilarity(Applies, function=ops.cosine_similarity, tensors=2):
    """Finds the cosines of the angles between the vectors along `dim`."""
class PairwiseDistance(Applies, function=ops.pairwise_distance, tensors=2):
    """Finds the distances between the vectors along the last axis."""
class LocalResponseNorm(Applies, function=ops.local_response_norm):
    """Scales each element down by the squares of its neighbouring channels."""

class MSELoss(Applies, function=ops.mse_loss, tensors=2):
    """Measures the squared difference between outputs and targets."""
class L1Loss(Applies, function=ops.l1_loss, tensors=2):
    """Measures the absolute difference between outputs and targets."""
class SmoothL1Loss(Applies, function=ops.smooth_l1_loss, tensors=2):
    """Measures the absolute difference, rounded to a parabola below `beta`."""
class HuberLoss(Applies, function=ops.huber_loss, tensors=2):
    """Measures half the squared difference below `delta`, and grows linearly above it."""
class BCELoss(Applies, function=ops.binary_cross_entropy, tensors=2):
    """Measures the binary cross-entropy of probabilities."""
class BCEWithLogitsLoss(Applies, function=ops.binary_cross_entropy_with_logits, tensors=2):
    """Measures the binary cross-entropy of logits."""
class KLDivLoss(Applies, function=ops.kl_div, tensors=2):
    """Measures the Kullback-Leibler divergence between targets and log-probabilities."""
class NLLLoss(Applies, function=ops.nll_loss, tensors=2):
    """Takes the negated log-probability of each target class."""
class CrossEntropyLoss(Applies, function=ops.cross_entropy, tensors=2):
    """Measures the cross-entropy of logits, against classes or their probabilities."""
class CTCLoss(Applies, function=ops.ctc_loss, tensors=4):
    """Measures the negative log-likelihood of label sequences, over all their alignments."""
class PoissonNLLLoss(Applies, function=ops.poisson_nll_loss, tensors=2):
    """Measures the negative log-likelihood of counts."""
class GaussianNLLLoss(Applies, function=ops.gaussian_nll_loss, tensors=3):
    """Measures the negative log-likelihood under normal distributions."""
class SoftMarginLoss(Applies, function=ops.soft_margin_loss, tensors=2):
    """Measures the logistic loss, against targets of 1 and -1."""
class MultiLabelSoftMarginLoss(Applies, function=ops.multilabel_soft_margin_loss, tensors=2):
    """Measures the binary cross-entropy of logits, on average over the classes."""
class MarginRankingLoss(Applies, function=ops.margin_ranking_loss, tensors=3):
    """Measures how far pairs of scores are from being in order by `margin`."""
class HingeEmbeddingLoss(Applies, function=ops.hinge_embedding_loss, tensors=2):
    """Measures the distances of like pairs, and how far those of others are below `margin`."""
class CosineEmbeddingLoss(Applies, function=ops.cosine_embedding_loss, tensors=3):
    """Measures how far the cosines of like pairs are below 1, and those of others above `margin`."""
class TripletMarginLoss(Applies, function=ops.triplet_margin_loss, tensors=3):
    """Measures how far a negative is from being `margin` further from the anchor than a positive."""
class MultiMarginLoss(Applies, function=ops.multi_margin_loss, tensors=2):
    """Measures how far the target class is from leading each other by `margin`."""
class MultiLabelMarginLoss(Applies, function=ops.multilabel_margin_loss, tensors=2):
    """Measures how far each target class is from leading each other class by 1."""
# fmt: on


class Identity(Module):
    """Returns its input."""

    def forward(self, input: Value) -> Value:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return ops.flatten(input, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits axis `dim` into axes of the given sizes."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return ops.unflatten(input, self.dim, self.unflattened_size)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales up the rest."""

    _drop: ClassVar[Callable[..., Tensor]] = staticmethod(ops.dropout)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_probability(p)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        result = type(self)._drop(input, self.p)
        return input.assign(result) if self.inplace else result


class Dropout2d(Dropout):
    """In training, zeroes each whole channel with probability `p`, and scales up the rest."""

    _drop = staticmethod(ops.dropout2d)


class Dropout1d(Dropout):
    """In training, zeroes each channel of a sequence with probability `p`, and scales up the rest."""

    _drop = staticmethod(ops.dropout1d)


class Dropout3d(Dropout):
    """In training, zeroes each channel of a volume with probability `p`, and scales up the rest."""

    _drop = staticmethod(ops.dropout3d)


class AlphaDropout(Dropout):
    """In training, drops elements so that a mean of 0 and a variance of 1 are kept, as after `SELU`."""

    _drop = staticmethod(functools.partial(ops.alpha_dropout, training=True))


class _Pad(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str]
    value: float | None = None

    def __init_subclass__(cls, rank: int = 0, mode: str = "constant") -> None:
        if rank:
            cls._rank, cls._mode = rank, mode

    def __init__(self, padding: int | Sequence[int]) -> None:
        self.padding = per_axis(padding, 2 * self._rank, "padding")

    def forward(self, input: Tensor) -> Tensor:
        return ops.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value


# fmt: off
class ConstantPad1d(_ConstantPad, rank=1):
    """Pads the last axis with `value`."""
class ConstantPad2d(_ConstantPad, rank=2):
    """Pads the last two axes with `value`."""
class ConstantPad3d(_ConstantPad, rank=3):
    """Pads the last three axes with `value`."""
class ZeroPad2d(_Pad, rank=2):
    """Pads the last two axes with zeros."""
class ReflectionPad1d(_Pad, rank=1, mode="reflect"):
    """Pads the last axis with the mirror image of what is next to each edge."""
class ReflectionPad2d(_Pad, rank=2, mode="reflect"):
    """Pads the last two axes with the mirror image of what is next to each edge."""
class ReplicationPad1d(_Pad, rank=1, mode="replicate"):
    """Pads the last axis by repeating each edge."""
class ReplicationPad2d(_Pad, rank=2, mode="replicate"):
    """Pads the last two axes by repeating each edge."""
# fmt: on
