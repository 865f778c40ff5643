"""Samples text from a causal language model, with one compiled program for every token."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..base.errors import ArgumentError
from ..tracing.autocast import half_type
from ..tracing.calls.family import exact_shapes
from ..tracing.function import jit
from ..tracing.random import Generator, default_generator
from ..tracing.tensor import Tensor
from .attention import KVCache
from .module import Module
from .sampling import sampled

_PROMPT_CHUNK = 32
_LEAST_CACHE = 256

Rule = tuple[float, int | None, float | None]  # the temperature, top_k and top_p


class _Decoder:
    """A model's programs, which each end in the draw of a token, and the cache that they work on.

    They draw from whichever generator's `state` they are given.
    """

    def __init__(self, model: Module, length: int) -> None:
        cache, generator = KVCache(length), Generator(0)

        def drawn(logits: Tensor, rule: Rule, state: Tensor) -> Tensor:
            generator.state.assign(state)
            return sampled(logits, *rule, generator)

        def read(tokens: Tensor) -> None:
            model(tokens, cache=cache)  # With no result, the output layer is left out.

        self.cache, self.generator = cache, generator
        self.read = exact_shapes()(jit(read))
        self.next_after = exact_shapes()(
            jit(lambda token, *draw: drawn(model(token, cache=cache)[0, -1], *draw))
        )
        self.next_in_window = exact_shapes()(
            jit(lambda window, last, *draw: drawn(model(window)[0, last], *draw))
        )


class _Idle(dict[object, _Decoder]):
    """The decoder that a model last used, since tracing a deep model takes as long as a page of text."""

    def __reduce__(self) -> Any:
        return _Idle, ()  # A copy of the model starts with none.


@contextmanager
def _borrowed_decoder(model: Module, length: int) -> Iterator[_Decoder]:
    """No two texts that are under way get the same one."""
    idle = vars(model).setdefault("_idle_decoder", _Idle())
    kinds = frozenset((x.shape, x.dtype, x.device) for x in model.parameters())
    key = id(model), length, kinds, half_type.get()
    decoder = idle.pop(key, None) or _Decoder(model, length)
    idle.clear()
    decoder.cache.reset()
    try:
        yield decoder
    finally:
        idle.clear()
        idle[key] = decoder


def generate(
    model: Module,
    prompt: Sequence[int],
    count: int,
    context: int,
    temperature: float = 1.0,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_token_id: int | Iterable[int] | None = None,
) -> Iterator[int]:
    """Yield up to `count` tokens that continue the prompt, each from the last `context` before it.

    Call `model.eval()` first. A model whose `takes_cache` is true reads each token once, for as long
    as the text fits the context. After that every position shifts, and it reads the whole window.
    The model keeps the programs and the cache for its next text.

    Args:
        temperature: 0 always takes the likeliest token.
        seed: With none, draws come from the default generator.
        top_k: Draw only from so many of the likeliest tokens.
        top_p: And only from the fewest of those whose probabilities add up to this.
        eos_token_id: A token, or several, after which the text stops.

    >>> counter = nn.Embedding(4, 4)  # gives the highest logit to the next number
    >>> _ = counter.weight.assign(np.roll(np.eye(4), 1, axis=1))
    >>> list(nn.generate(counter, prompt=[0], count=5, context=8, temperature=0))
    [1, 2, 3, 0, 1]
    >>> list(nn.generate(counter, [0], 5, 8, top_p=0.3, eos_token_id=3))
    [1, 2, 3]
    """
    if not len(prompt):
        raise ArgumentError("the prompt is empty; give at least one token")
    if not temperature >= 0 or (top_k is not None and top_k < 1):
        raise ArgumentError(f"the temperature cannot be {temperature} with top_k {top_k}")
    if top_p is not None and not 0 <= top_p <= 1:
        raise ArgumentError(f"top_p must be from 0 to 1, not {top_p}")
    ends = [eos_token_id] if isinstance(eos_token_id, int | np.integer) else eos_token_id
    stops = set() if ends is None else set(map(int, ends))
    tokens = list(map(int, prompt))
    rule = float(temperature), top_k and int(top_k), None if top_p is None else float(top_p)
    state = (default_generator if seed is None else Generator(seed)).state
    # No longer than it need be, in few enough sizes that their kernels are reused.
    length = min(max(1 << (len(tokens) + count - 1).bit_length(), _LEAST_CACHE), context)
    with _borrowed_decoder(model, length) as decoder:
        cached = 0
        for _ in range(count):
            if getattr(model, "takes_cache", False) and len(tokens) <= context:
                while len(tokens) - cached > _PROMPT_CHUNK:
                    decoder.read(np.array([tokens[cached : cached + _PROMPT_CHUNK]]))
                    cached += _PROMPT_CHUNK
                for token in tokens[cached:]:  # Only the last one's draw counts.
                    drawn = decoder.next_after(np.array([[token]]), rule, state)
                cached = len(tokens)
            else:
                recent = tokens[-context:]
                window = np.pad([recent], ((0, 0), (0, context - len(recent))))
                drawn = decoder.next_in_window(window, np.array(len(recent) - 1), rule, state)
            state.assign(decoder.generator.state)
            tokens.append(int(drawn))
            yield tokens[-1]
            if tokens[-1] in stops:
                return
