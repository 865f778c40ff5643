"""Modules, with PyTorch's names, arguments and parameter layouts."""

from . import functional as functional, init as init, metrics as metrics, utils as utils
from .attention import (
    KVCache as KVCache,
    MultiheadAttention as MultiheadAttention,
    PositionalEncoding as PositionalEncoding,
)
from .containers import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    ParameterDict as ParameterDict,
    ParameterList as ParameterList,
    Sequential as Sequential,
)
from .convolution import (
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    Conv3d as Conv3d,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose2d as ConvTranspose2d,
    ConvTranspose3d as ConvTranspose3d,
)
from .fitting import fit as fit, predict as predict
from .generation import generate as generate
from .gpt import GPT as GPT
from .layers import (
    Embedding as Embedding,
    EmbeddingBag as EmbeddingBag,
    LazyLinear as LazyLinear,
    Linear as Linear,
    PReLU as PReLU,
)
from .llama import Llama as Llama
from .loop import TrainingLoop as TrainingLoop
from .lora import add_lora as add_lora, merge_lora as merge_lora
from .module import Buffer as Buffer, Module as Module, Parameter as Parameter
from .normalization import (
    ILN as ILN,
    AdaILN as AdaILN,
    BatchNorm1d as BatchNorm1d,
    BatchNorm2d as BatchNorm2d,
    BatchNorm3d as BatchNorm3d,
    GroupNorm as GroupNorm,
    InstanceNorm1d as InstanceNorm1d,
    InstanceNorm2d as InstanceNorm2d,
    InstanceNorm3d as InstanceNorm3d,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
)
from .recurrent import (
    GRU as GRU,
    LSTM as LSTM,
    RNN as RNN,
    GRUCell as GRUCell,
    LSTMCell as LSTMCell,
    RNNCell as RNNCell,
)
from .siren import Siren as Siren
from .stateless import (
    CELU as CELU,
    ELU as ELU,
    GELU as GELU,
    GLU as GLU,
    SELU as SELU,
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AdaptiveAvgPool3d as AdaptiveAvgPool3d,
    AdaptiveMaxPool1d as AdaptiveMaxPool1d,
    AdaptiveMaxPool2d as AdaptiveMaxPool2d,
    AdaptiveMaxPool3d as AdaptiveMaxPool3d,
    AlphaDropout as AlphaDropout,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    AvgPool3d as AvgPool3d,
    BCELoss as BCELoss,
    BCEWithLogitsLoss as BCEWithLogitsLoss,
    ChannelShuffle as ChannelShuffle,
    ConstantPad1d as ConstantPad1d,
    ConstantPad2d as ConstantPad2d,
    ConstantPad3d as ConstantPad3d,
    CosineEmbeddingLoss as CosineEmbeddingLoss,
    CosineSimilarity as CosineSimilarity,
    CrossEntropyLoss as CrossEntropyLoss,
    CTCLoss as CTCLoss,
    Dropout as Dropout,
    Dropout1d as Dropout1d,
    Dropout2d as Dropout2d,
    Dropout3d as Dropout3d,
    Flatten as Flatten,
    Fold as Fold,
    GaussianNLLLoss as GaussianNLLLoss,
    Hardshrink as Hardshrink,
    Hardsigmoid as Hardsigmoid,
    Hardswish as Hardswish,
    Hardtanh as Hardtanh,
    HingeEmbeddingLoss as HingeEmbeddingLoss,
    HuberLoss as HuberLoss,
    Identity as Identity,
    KLDivLoss as KLDivLoss,
    L1Loss as L1Loss,
    LeakyReLU as LeakyReLU,
    LocalResponseNorm as LocalResponseNorm,
    LogSigmoid as LogSigmoid,
    LogSoftmax as LogSoftmax,
    MarginRankingLoss as MarginRankingLoss,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
    MaxPool3d as MaxPool3d,
    Mish as Mish,
    MSELoss as MSELoss,
    MultiLabelMarginLoss as MultiLabelMarginLoss,
    MultiLabelSoftMarginLoss as MultiLabelSoftMarginLoss,
    MultiMarginLoss as MultiMarginLoss,
    NLLLoss as NLLLoss,
    PairwiseDistance as PairwiseDistance,
    PixelShuffle as PixelShuffle,
    PixelUnshuffle as PixelUnshuffle,
    PoissonNLLLoss as PoissonNLLLoss,
    ReflectionPad1d as ReflectionPad1d,
    ReflectionPad2d as ReflectionPad2d,
    ReLU as ReLU,
    ReLU6 as ReLU6,
    ReplicationPad1d as ReplicationPad1d,
    ReplicationPad2d as ReplicationPad2d,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    SmoothL1Loss as SmoothL1Loss,
    SoftMarginLoss as SoftMarginLoss,
    Softmax as Softmax,
    Softmin as Softmin,
    Softplus as Softplus,
    Softshrink as Softshrink,
    Softsign as Softsign,
    Tanh as Tanh,
    Tanhshrink as Tanhshrink,
    Threshold as Threshold,
    TripletMarginLoss as TripletMarginLoss,
    Unflatten as Unflatten,
    Unfold as Unfold,
    Upsample as Upsample,
    ZeroPad2d as ZeroPad2d,
)
from .stopping import Stopped as Stopped
from .tokenizer import Tokenizer as Tokenizer
from .transformer import (
    Transformer as Transformer,
    TransformerDecoder as TransformerDecoder,
    TransformerDecoderLayer as TransformerDecoderLayer,
    TransformerEncoder as TransformerEncoder,
    TransformerEncoderLayer as TransformerEncoderLayer,
)

# Type checkers go by `name as name`, and would take an `__all__` that is computed for an empty one.
globals()["__all__"] = ["functional", "init", "metrics", "utils"] + [
    name for name, value in globals().items() if callable(value)
]
