from typing import Literal, Self, final

from allocator._arena import Arena

@final
class Recording:
    def __new__(
        cls, arena: Arena, path: str, role: Literal["alone", "parent", "worker"]
    ) -> Self: ...
    def stop(self) -> None: ...
