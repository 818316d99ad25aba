from typing import SupportsIndex, final

from allocator._buffer import Buffer
from allocator._device import Device
from allocator._sizes import Size
from allocator._stats import Stats

@final
class Arena:
    idle_delay: float | None
    huge_pages: bool
    def __init__(
        self,
        device: Device | str = "cpu",
        limit: Size | None = None,
        debug: bool = False,
        *,
        idle_delay: float | None = 5.0,
        huge_pages: bool = True,
    ) -> None: ...
    def allocate(
        self,
        size: Size,
        alignment: Size = 64,
        stream: SupportsIndex | None = None,
        *,
        zeroed: bool = False,
    ) -> Buffer: ...
    def stats(self) -> Stats: ...
    def reset_peaks(self) -> None: ...
    def trim(self) -> int: ...
    def check(self, *, leaks: bool = False) -> None: ...
    @property
    def device(self) -> Device: ...
    @property
    def limit(self) -> int | None: ...
    @limit.setter
    def limit(self, limit: Size | None) -> None: ...
    @property
    def debug(self) -> bool: ...
    @property
    def handle(self) -> int: ...

def default_arena(device: Device | str = "cpu") -> Arena: ...
def library_version() -> str: ...
