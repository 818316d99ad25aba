"""Notices when a module is no longer what was exported.

Only the attributes that forward has read are watched, so a counter that the training loop keeps on
the module costs no export, and a check is a few passes over flat lists.
"""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from allocator.training._torch import refusals
from allocator.training._torch.export import one_at_a_time

#: The names that were looked up in each module's attributes, by the identity of that dict.
Reads: TypeAlias = dict[int, set[str]]

kind_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_HOLDERS = ("_parameters", "_buffers")
_OPAQUE: tuple[type, ...] = (nn.Module, Tensor, type, types.FunctionType, types.ModuleType)
#: How many items a check gets through in about a microsecond.
_ITEMS_PER_CALL = 24


@contextlib.contextmanager
def recording(reads: Reads) -> Iterator[None]:
    def note(module: nn.Module, name: str) -> Any:
        reads.setdefault(id(object.__getattribute__(module, "__dict__")), set()).add(name)
        return object.__getattribute__(module, name)

    with one_at_a_time:
        nn.Module.__getattribute__ = note  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            del nn.Module.__getattribute__


class Watch:
    """Parameters and buffers may be replaced by others of their kind; all else must stay.

    With `switches_only`, numbers and lists may change too: a forward that runs in PyTorch may
    well change them itself.
    """

    def __init__(
        self,
        module: nn.Module,
        reads: Reads,
        constants: Iterable[Tensor] = (),
        switches_only: bool = False,
    ) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._lists: list[list[Any]] = []
        self._sized: dict[int, Any] = {id(hooks): hooks for hooks in refusals.hooks_of_all()}
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []
        for attributes in map(vars, module.modules()):
            for name in reads.get(id(attributes), set()).union(["_modules"]).difference(_HOLDERS):
                value = attributes.get(name)
                if not switches_only or name == "_modules" or isinstance(value, bool | None):
                    self._add(attributes, [name])
                    self._add_contents(value)
            self._add_weights(attributes)
        self._values, self._lengths = self._read(), list(map(len, self._sized.values()))
        self._constants = [tensor for tensor in constants if not tensor.is_inference()]
        self._versions = self._read_versions()
        weights = self.weights()
        self._kinds = list(map(kind_of, weights))
        self._places = collections.defaultdict[int, list[int]](list)
        for place, tensor in enumerate(weights):
            self._places[id(tensor)].append(place)
        self._ties = [(first, other) for first, *rest in self._places.values() for other in rest]
        #: A check once in this many calls adds about a microsecond to each.
        self.period = 1 + (len(self._values) + 8 * len(weights)) // _ITEMS_PER_CALL

    def holds(self) -> bool:
        if list(map(len, self._sized.values())) != self._lengths:
            return False
        values = self._read()
        if not all(map(operator.is_, values, self._values)):
            if not all(map(_is_same, values, self._values)):
                return False
            self._values = values
        weights = self.weights()
        try:
            kinds = list(map(kind_of, weights))
        except AttributeError:  # one has become None
            return False
        return (
            kinds == self._kinds
            and all(weights[first] is weights[other] for first, other in self._ties)
            and self._read_versions() == self._versions
        )

    def weights(self) -> list[Any]:
        """What is now in each place that held a parameter or a buffer."""
        return list(map(dict.get, self._holders, self._names))

    def place_of(self, weight: Tensor) -> int:
        """For a tensor that the module held when the watch began."""
        return self._places[id(weight)][0]

    def put(self, weights: Mapping[int, Tensor]) -> None:
        """Puts tensors in these places, and in those that are tied to them."""
        tied = {other: weights[first] for first, other in self._ties if first in weights}
        for place, tensor in {**weights, **tied}.items():
            self._holders[place][self._names[place]] = tensor

    def _add(self, holder: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            self._dicts.append(holder)
            self._keys.append(key)

    def _add_contents(self, value: Any) -> None:
        """One level down: a dict's or a list's items, or the fields of a configuration."""
        if not isinstance(value, (dict, list, *_OPAQUE)):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list) and id(value) not in self._sized:
            self._sized[id(value)] = value
            if isinstance(value, dict):
                self._add(value, value)
            else:
                self._lists.append(value)

    def _add_weights(self, attributes: dict[str, Any]) -> None:
        self._add(attributes, _HOLDERS)
        for holder in map(attributes.__getitem__, _HOLDERS):
            self._sized[id(holder)] = holder
            for name, tensor in holder.items():
                if tensor is None:
                    self._add(holder, [name])
                else:
                    self._holders.append(holder)
                    self._names.append(name)

    def _read(self) -> list[Any]:
        return [*map(dict.get, self._dicts, self._keys), *itertools.chain(*self._lists)]

    def _read_versions(self) -> list[tuple[int, int]]:
        return [(tensor._version, tensor.data_ptr()) for tensor in self._constants]


def _is_same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(_is_same, now, before))
    return isinstance(now, int | float | str) and now == before
