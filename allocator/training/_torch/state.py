"""Undoes what forward does to a module's attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from allocator.training._torch.errors import ExportError


class Snapshot:
    """The attributes of every submodule, and the contents of those that are lists or dicts."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = [(name, m, dict(vars(m))) for name, m in module.named_modules()]
        self._containers: list[tuple[Any, Any]] = [
            (item, item.copy())
            for _, _, attributes in self._modules
            for item in attributes.values()
            if isinstance(item, list | dict)
        ]

    def refuse_side_effects(self) -> None:
        """Raises if forward left something in a plain attribute, as the graph's steps will not."""
        for prefix, module, before in self._modules:
            for name, now in vars(module).items():
                old = before.get(name)
                counts = type(old) in (bool, int, float) and now is not old and now != old
                if counts or (name != "_buffers" and _holds_result(now)):
                    raise ExportError(
                        f"forward sets the attribute {f'{prefix}.{name}'.lstrip('.')}, which a "
                        "graph cannot do; return the value, or keep it in a buffer"
                    )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            for _, module, attributes in self._modules:
                # Never empty on the way, since another thread may be about to call the module.
                for added in vars(module).keys() - attributes.keys():
                    del vars(module)[added]
                vars(module).update(attributes)
            for container, contents in self._containers:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)


def _holds_result(item: Any) -> bool:
    if isinstance(item, Tensor) or (isinstance(item, list | tuple | dict) and item):
        return any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(item))
    return False
