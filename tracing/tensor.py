"""`Tensor`: a backing, perhaps seen through a view, and the ways to make, read and assign to one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, overload

import numpy as np

from ..base import device_names
from ..base.errors import DTypeError, ShapeError, TraceError
from ..base.origin import here
from ..dsl import capture
from ..dsl.ir import affine, algebra, primitives
from ..dsl.ir.dtypes import FLOAT32, DType, as_dtype
from ..dsl.ir.expr import collector_paused
from ..dsl.ir.lengths import witness
from ..dsl.ir.operations import Op
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Shape, Stage, Value
from ..dsl.scalar import Scalar, as_scalar
from ..dsl.views import IndexMap, broadcast_indices, repeats
from ..runtime import dlpack
from ..runtime.cpu import CPU
from ..runtime.device import Device, DeviceArray
from ..runtime.foreign import as_array, is_array, is_on_host
from ..runtime.registry import as_device, device_of
from . import routes
from .backing import Backing, View, vertex_of
from .floats import RuntimeFloat
from .grad_mode import no_grad, no_grad_block
from .sizes import Size, as_sizes
from .tape import Copy, Vertex, pass_on_retention, result_of
from .trace import Trace, current_trace, escaped, recording_into, untraced, use_device

if TYPE_CHECKING:
    from ..ops.methods import Methods
else:
    Methods = object  # that module adds the methods once the operators exist

# What indexes whole tensors. A key with a `Scalar` in it reads an element instead.
_Selector: TypeAlias = "int | slice | list[Any] | range | EllipsisType | Shaped | None"

_named = functools.cache(device_names.device)


class Shaped(Protocol):
    """A tensor or an array of any library, or one of NumPy's numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Tensor(Methods):
    """An array on the CPU or a GPU, with PyTorch's methods. Make one with `eg.tensor` or any operator.

    Slices and other views share its elements. Inside `jit` it stands for a value of the program, and
    has no elements to look at. Indexed with a lambda's parameters, it gives one element.

    >>> x = eg.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> x[0].zero_()
    tensor([0., 0.])
    >>> x.shape, x.device, x.sum().item()
    ((2, 2), 'cpu', 7.0)
    """

    __slots__ = ("__weakref__", "backing", "view_")
    __array_priority__ = 1000  # so that `numpy_array + tensor` comes to us
    can_freeze = is_frozen = False  # no gradient passes to one that is frozen

    def __init__(self, backing: Backing, view: View | None = None) -> None:
        if not isinstance(backing, Backing):
            raise DTypeError("make a tensor with eg.tensor(data), not eg.Tensor(data)")
        self.backing, self.view_ = backing, view

    def on_backing(self, backing: Backing) -> Tensor:
        """Make a tensor that a trace treats as it would this one, but with other elements."""
        return Tensor(backing)

    @property
    def shape(self) -> Shape:
        shape = self.view_.to_backing.shape if self.view_ else self.backing.shape
        return shape if witness.get() is None else as_sizes(shape)

    @property
    def dtype(self) -> DType:
        return self.backing.dtype

    @property
    def device(self) -> device_names.device:
        """The name of the device that it is on, such as "cpu", "cuda" or "cuda:1"."""
        trace = self.backing.trace or (self.backing.follows_program and current_trace())
        return _named((trace.device if trace else self.backing.device).name)

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    def cpu(self) -> Tensor:
        """Return the tensor if it is on the CPU, and otherwise a copy there."""
        return self.to("cpu")

    def cuda(self) -> Tensor:
        """Return the tensor if it is on the GPU, and otherwise a copy there."""
        return self.to("cuda")

    @property
    def ndim(self) -> int:
        return len(extents_of(self))

    @property
    def is_traced(self) -> bool:
        """Whether it was made inside a traced function, and so has no elements to look at.

        >>> eg.ones(1).is_traced, eg.jit(lambda x: (x + 1).is_traced)(eg.ones(1))
        (False, True)
        """
        return self.backing.trace is not None

    def dim(self) -> int:
        """Count the axes."""
        return self.ndim

    def numel(self) -> int:
        """Count the elements."""
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        """Tell whether the dtype is one of the float types."""
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        """Tell whether the elements lie next to each other, in row-major order."""
        return self.view_ is None or self.view_.to_backing.is_contiguous

    def numpy(self) -> Array:
        """Return a copy of the elements as they are now. Unlike PyTorch's, it never shares memory.

        >>> eg.arange(3).numpy()
        array([0, 1, 2])
        """
        return np.array(memory_of(self), order="C")

    def tolist(self) -> Any:
        """Return the elements as nested lists of Python's numbers, or as one number if it is 0-d."""
        memory = memory_of(self)
        return (memory.astype(np.float32) if self.dtype is DType.bfloat16 else memory).tolist()

    def item(self) -> bool | int | float:
        """Return its only element as a Python number."""
        if self.numel() != 1:
            raise ShapeError(
                f"a tensor of shape {self.shape} is not one number; reduce or index it first"
            )
        element = memory_of(self).reshape(())
        return float(element) if self.dtype.is_floating_point else element.item()

    def assign(self, value: Any) -> Self:
        """Replace the elements, broadcasting and converting `value`, and return the tensor.

        Its views see the change. Inside `jit`, each call of the program makes it.

        >>> x = eg.zeros(3)
        >>> x[1:].assign(7)
        tensor([7., 7.])
        >>> x
        tensor([0., 7., 7.])
        """
        value = value if isinstance(value, Tensor) else _as_element_of(self, value)
        if not _broadcasts_to(value.shape, self.shape):
            raise ShapeError(
                f"cannot assign a tensor of shape {value.shape} to one of shape {self.shape}"
            )
        if (trace := current_trace()) is None:
            history = routes.after_write(self.backing, self.view_, _copy_of(value), value.shape)
            _assign_now(self, value)
            if history:
                pass_on_retention(history[0].vertex, history[1])
                history[0].vertex = history[1]
            return self
        # A node of its own, so that the two handles can be told apart when gradients are asked for.
        axes = affine.variables(shape := extents_of(self))
        subscripts = broadcast_indices(axes, value.shape)
        indices = [affine.integer(k) if isinstance(k, int) else k for k in subscripts]
        body = algebra.cast(algebra.read(value_of(value), indices), self.dtype)
        new = Stage(shape=shape, dtype=self.dtype, body=body, origin=here())
        routes.write(trace, self.backing, self.view_, new)
        return self

    def as_element(self) -> Scalar:
        """Return a 0-d tensor as a number in index notation.

        >>> eg.compute(lambda i: i * eg.tensor(2).as_element(), 3)
        tensor([0, 2, 4], dtype=int64)
        """
        return capture.element(value_of(self), (), self)

    # A key of unknown type gets the first form, and is most often made of a lambda's indices.
    @overload
    def __getitem__(self, key: Scalar | tuple[Scalar, ...]) -> Scalar: ...
    @overload
    def __getitem__(self, key: _Selector | tuple[_Selector, ...]) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: tuple[Scalar | _Selector, ...]) -> Scalar: ...
    def __getitem__(self, key: Any) -> Tensor | Scalar:
        """In index notation, an element. Otherwise, NumPy's indexing."""
        parts = key if isinstance(key, tuple) else (key,)
        is_single = all(
            isinstance(k, int | np.integer) or getattr(k, "shape", None) == () for k in parts
        )
        if any(isinstance(k, Scalar) for k in parts) or (is_single and capture.current()):
            return capture.element(value_of(self), parts, self)
        return self._index(key)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self._index(k) for k in range(len(self)))

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point:
            raise DTypeError(f"a tensor of {self.dtype} cannot serve as an integer")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __dlpack__(self, **options: Any) -> object:
        backing = self.backing
        backing.is_exported, backing.is_unreached = True, False
        own, wanted = self.__dlpack_device__(), options.get("dl_device")
        if wanted not in (None, own, CPU.dlpack_id):
            raise BufferError(f"this tensor is on {self.device}; move it with .to(device) first")
        is_moved = wanted not in (None, own)
        strided = self.view_ and self.view_.to_backing.strided
        is_scattered = bool(self.view_ and self.numel() and not strided)
        if is_moved or is_scattered or options.get("copy"):
            if options.get("copy") is False:
                raise BufferError("only a copy of this tensor can be exported in that form")
            copy = tensor(self, device="cpu" if is_moved else None)
            return copy.__dlpack__(**options | {"copy": None})
        if backing.device.is_host and self.dtype is not DType.bfloat16:
            return memory_of(self).__dlpack__(**options)
        layout = strided or (0, affine.strides_of(self.shape))
        backing.device.lend_to(options.get("stream"))
        return dlpack.exported(backing.array, self.shape, *layout)

    def __dlpack_device__(self) -> tuple[int, int]:
        _require_elements(self)
        return self.backing.device.dlpack_id

    def __reduce__(self) -> Any:
        is_leaf = bool((self.view_ or self.backing).leaf) and not self.backing.has_parameter
        return tensor, (self.numpy(), None, self.device, is_leaf)

    def __repr__(self) -> str:
        if self.backing.memory is None or current_trace():
            return f"tensor(<traced>, shape={extents_of(self)}, dtype={self.dtype})"
        elements = np.array2string(memory_of(self), separator=", ", prefix="tensor(", precision=4)
        device = "" if self.device == CPU.name else f", device={self.device!r}"
        dtype = "" if self.dtype is FLOAT32 else f", dtype={self.dtype}"
        return f"tensor({elements}{device}{dtype})"


def extents_of(x: Tensor) -> Shape:
    """Its shape as the compiler holds it, with a length for each size that changes."""
    return x.view_.to_backing.shape if x.view_ else x.backing.shape


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        repeats(size) or size == wanted for size, wanted in pairs
    )


def _as_element_of(like: Tensor, value: Any) -> Tensor:
    return tensor(value, None if is_array(value) else like.dtype)


@collector_paused()
def _run_on_device(f: Callable[[], Sequence[Tensor]]) -> list[DeviceArray]:
    """Run a copy or an assignment as a kernel, where NumPy cannot reach the memory."""
    with recording_into(trace := Trace()):
        outputs = list(map(value_of, f()))
    runner, inputs, _ = trace.runner((), outputs)
    return runner.call(inputs, (), inputs)


def _assign_now(target: Tensor, value: Tensor) -> None:
    _require_elements(target)
    backing, device = target.backing, target.backing.device
    backing.is_unreached = False
    if backing.saved:
        backing.take_back(target.numel() * target.dtype.itemsize)
    if not device.is_host and (target.view_ or value.backing.device is device):
        source = value if value.backing.device is device else tensor(value, device=device)

        def assignment() -> list[Tensor]:
            target.assign(source)
            return []

        _run_on_device(assignment)
        return
    new = memory_of(value)
    if value.dtype is not target.dtype:
        new = primitives.evaluate(Op.CAST, [new], target.dtype)
    if target.view_:
        whole = backing.array.read()
        target.view_.to_backing.write_array(whole, np.broadcast_to(new, target.shape))
    else:
        backing.array.write(new)


def _require_elements(x: Tensor) -> None:
    trace = current_trace()
    is_stale_view = trace is None and x.view_ and x.view_.to_backing.uses_traced_values
    if x.backing.trace not in (None, trace) or is_stale_view:
        raise escaped("tensor")
    if trace is not None or x.backing.memory is None:
        raise TraceError(
            "a tensor's elements are not known while a jit function or an operator is traced, so "
            "Python's `if`, .item(), math and NumPy cannot use them; use eg.where and eingrad's own "
            "functions, or return the tensor and look at it outside"
        )


def memory_of(x: Tensor) -> Array:
    """Return the elements on the host, with no copy if that can be helped. In a trace there are none."""
    _require_elements(x)
    whole = x.backing.array.read()
    return x.view_.to_backing.read_array(whole) if x.view_ else whole


def value_of(x: Tensor) -> Value:
    """Return the node of the current trace that the tensor points at."""
    if (trace := current_trace()) is None:
        raise TraceError("an index was used outside the eg.compute or reduction that made it")
    return routes.read(trace, x.backing, route_of(x))


def tensor_of(value: Value) -> Tensor:
    """Make a tensor that points at a node of the current trace."""
    if trace := current_trace():
        trace.count_tensor()
        if block := no_grad_block.get():
            trace.constants[block, value] = value
    return Tensor(Backing(value.shape, value.dtype, trace=trace, value=value))


def detaching(x: Tensor) -> View:
    """Make the view of all of `x` that passes no gradient on to it."""
    return routes.view_of(x.view_, routes.detaching_map(extents_of(x)))


def route_of(x: Tensor) -> View | None:
    """Return the view through which `x` is read just now: for a frozen parameter, one that detaches."""
    if not x.is_frozen:
        return x.view_
    known = trace.frozen if (trace := current_trace()) else {}
    if (x.backing, x.view_) not in known:
        known[x.backing, x.view_] = detaching(x)
    view: View = known[x.backing, x.view_]
    return view


def viewed(x: Tensor, index_map: IndexMap) -> Tensor:
    """Make the view of `x` through the map."""
    is_constant = no_grad_block.get() and x.dtype.is_floating_point
    return Tensor(
        x.backing, routes.view_of(detaching(x) if is_constant else route_of(x), index_map)
    )


def tensor(
    data: Any, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor with a copy of `data`: a number, nested lists, or an array of any DLPack library.

    Unless `dtype` or `device` says otherwise, Python's floats become float32, and an array keeps its
    dtype and device.

    >>> eg.tensor([1.0, 2.5]), eg.tensor([1, 2], dtype="int8")
    (tensor([1. , 2.5]), tensor([1, 2], dtype=int8))
    """
    if requires_grad:
        with no_grad():
            copy = tensor(data, dtype, device)
        return copy.requires_grad_()
    use_device(device)
    wanted = None if dtype is None else as_dtype(dtype)
    trace = current_trace()
    if trace and (isinstance(data, Tensor) or type(data) in (RuntimeFloat, Size)):
        if isinstance(data, Tensor):
            source = value_of(data)
            shape, body = source.shape, algebra.cast(source.element, wanted or source.dtype)
        else:
            number = as_scalar(data)
            shape, body = (), algebra.cast(number.expr, wanted or number.stored().dtype)
        return tensor_of(Stage(shape=shape, dtype=body.dtype, body=body, origin=here()))
    with untraced():
        backing = Backing.of(_copied(data, wanted, None if device is None else as_device(device)))
    if trace is None:
        if isinstance(data, Tensor) and backing.dtype.is_floating_point:
            backing.vertex = _copy_of(data)
        return Tensor(backing)
    # In a trace the data is a constant: assigning to the result must not change the next call's.
    backing.follows_program = backing.device is CPU
    return tensor_of(trace.read(backing))


def history_of(x: Tensor) -> Vertex | None:
    """Return the tensor's vertex on the tape, if it requires a gradient."""
    return None if x.is_frozen else vertex_of(x.backing, x.view_)


def _copy_of(x: Tensor) -> Vertex | None:
    source = None if no_grad_block.get() else history_of(x)
    return source and result_of(Copy(source, x.dtype, x.backing.device))


def _copied(source: Any, dtype: DType | None, device: Device | None) -> DeviceArray:
    if not isinstance(source, Tensor) and not is_on_host(source):
        shared = from_dlpack(source)
        copy = _copied(shared, dtype, device)
        shared.backing.device.give_back(source)
        return copy
    home = source.backing.device if isinstance(source, Tensor) else CPU
    if not home.is_host and device in (None, home):
        _require_elements(source)
        layout = source.view_.to_backing.strided if source.view_ else (0, ())
        if layout and source.is_contiguous() and dtype in (None, source.dtype):
            # No kernel, which would be another one for each offset.
            part: DeviceArray = source.backing.array.part(layout[0], source.shape)
            return part.copy()
        return _run_on_device(lambda: [tensor(source, dtype, home)])[0]
    array = memory_of(source) if isinstance(source, Tensor) else _array_from(source, dtype)
    if dtype is not None and array.dtype != dtype.numpy:
        array = primitives.evaluate(Op.CAST, [array], dtype)
    return DeviceArray.holding(array, device or CPU)


def from_dlpack(array: Any) -> Tensor:
    """Make a tensor that shares the memory of another library's array, on the CPU or on a GPU.

    On the CPU, the array must be contiguous, aligned and writable.

    >>> array = np.zeros(2)
    >>> x = eg.from_dlpack(array).assign(3)
    >>> array
    array([3., 3.])
    """
    memory, view = device_of(array).borrow(array)
    return Tensor(Backing.of(memory, is_exported=True), View(view) if view else None)


def uninitialised(shape: Shape, dtype: DType) -> Tensor:
    """Make a real tensor on the CPU, even inside a trace, with whatever its memory held before."""
    return Tensor(Backing.of(DeviceArray.empty(shape, dtype, CPU)))


def portable(x: Tensor) -> Tensor:
    """Let `x` move to the device of any program that uses it, and return it.

    This is for small state, such as a counter, which should have no say in where a program runs.

    >>> calls = eg.portable(eg.tensor(0))
    >>> eg.jit(lambda x: x * calls.add_(1))(eg.ones(2))  # with x on a GPU, `calls` would move there
    tensor([1., 1.])
    """
    x.backing.follows_program = True
    return x


def _array_from(data: Any, wanted: DType | None) -> Array:
    if is_array(data):
        return as_array(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError("cannot make a tensor of lists that differ in length") from error
    if array.dtype.kind not in "biuf" and not isinstance(data, np.generic):
        raise DTypeError(
            f"cannot make a tensor of {type(data).__name__} data with dtype {array.dtype}"
        )
    if wanted is None and array.dtype == np.float64 and not isinstance(data, np.generic):
        return primitives.evaluate(Op.CAST, [array], FLOAT32)  # Python's own floats
    return array


def as_tensor(x: Any) -> Tensor:
    """Return `x` itself if it is a tensor, and otherwise `eg.tensor(x)`, which is a copy.

    >>> x = eg.as_tensor([1.0, 2.0])
    >>> eg.as_tensor(x) is x
    True
    """
    return x if isinstance(x, Tensor) else tensor(x)
