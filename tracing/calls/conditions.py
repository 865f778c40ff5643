"""When a trace serves a call: the state is like it was, and tensors come by the same routes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backing import Backing
from ..sameness import same
from ..state.snapshot import Binding, Snapshot
from ..tensor import Tensor
from .arguments import Arguments


def given_in(arguments: Arguments, as_is: Sequence[int]) -> list[Any]:
    """The arguments that a trace gets themselves, and so follows as state."""
    return (
        [*arguments.objects, *(arguments.subtrees[k] for k in as_is)]
        if as_is
        else arguments.objects
    )


def owner_of(x: Any) -> Any:
    """What a write to an argument changes, if it can be written."""
    return x.backing if isinstance(x, Tensor) else x if isinstance(x, list | dict) else None


@dataclass(eq=False)
class Conditions:
    """An argument is known by its position among the subtrees, and state by its snapshot's number.

    A trace has a stand-in for each argument. That is only the same as the real thing unless the
    argument is also reached another way, and is *touchy*: written, differentiated or compared by
    identity. Such arguments are given `as_is`.
    """

    snapshot: Snapshot
    expectations: Sequence[tuple[Callable[[], object], object]]
    as_is: Sequence[int]
    touchy_arguments: Collection[int]
    touchy_state: Collection[int]
    captured: Sequence[int]
    roots: Sequence[int]
    _derived: tuple[Binding | None, list[Backing], set[int]] = field(
        default_factory=lambda: (None, [], set()), init=False
    )

    def _match(self, given: Sequence[Any]) -> Binding | None:
        for read, expected in self.expectations:
            if (found := read()) is not expected and not same(found, expected):
                return None
        return self.snapshot.match(given)

    def hold_with(self, captured: Sequence[Backing]) -> bool:
        """Whether the state is as an earlier call found it, with the very same backings."""
        binding = self._match(self.snapshot.latest.given)
        return binding is not None and self._derive(binding)[1] == captured

    def hold(self, arguments: Arguments) -> bool:
        """If so, the arguments are told which objects and backings this call has."""
        binding = self._match(given_in(arguments, self.as_is))
        if binding is None:
            return False
        has_touchy = self.touchy_arguments or self.touchy_state or self.snapshot.identities
        if has_touchy and self.shared(arguments, binding):
            return False
        self.bind(arguments, binding)
        return True

    def bind(self, arguments: Arguments, binding: Binding) -> None:
        arguments.state, arguments.captured = binding.objects, self._derive(binding)[1]
        if self.roots:
            arguments.roots = [binding.objects[k] for k in self.roots]

    def _derive(self, binding: Binding) -> tuple[Any, list[Backing], set[int]]:
        if (derived := self._derived)[0] is not binding:
            at = binding.objects.__getitem__
            touchy = set(map(id, map(at, self.touchy_state))) | self.snapshot.identities
            derived = self._derived = binding, list(map(at, self.captured)), touchy
        return derived

    def shared(self, arguments: Arguments, binding: Binding) -> list[int]:
        """The further arguments that would have to be given as they are."""
        subtrees, touchy = arguments.subtrees, self._derive(binding)[2]
        # Nearly always, each argument is apart from all else.
        keys = [id(x.backing if isinstance(x, Tensor) else x) for x in subtrees]
        is_apart = len(set(keys)) == len(keys) and binding.ids.isdisjoint(keys)
        if is_apart and (not touchy or touchy.isdisjoint((*keys, *map(id, subtrees)))):
            return []
        owners = {k: id(o) for k, x in enumerate(subtrees) if (o := owner_of(x)) is not None}
        if self.touchy_arguments:
            counts = Counter(owners.values())
            own = (owners[k] for k in self.touchy_arguments if k in owners)
            touchy = touchy | {key for key in own if counts[key] > 1 or key in binding.ids}
        return [
            k
            for k, key in owners.items()
            if (key in touchy or id(subtrees[k]) in touchy) and k not in self.as_is
        ]
