"""Runs lifetimes through a real arena."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from allocator._arena import Arena
from allocator._device import Device
from allocator._errors import OutOfMemoryError
from allocator._sizes import Size
from allocator._stats import Stats

if TYPE_CHECKING:
    from allocator.planning import Lifetimes


@dataclass(frozen=True)
class Replay:
    """How a replay ended."""

    #: The arena's statistics at the end, or at the refusal.
    stats: Stats
    #: The row that was refused, and the arena's message.
    refused: int | None = None
    reason: str | None = None

    @property
    def fits(self) -> bool:
        return self.refused is None


def replay(
    lifetimes: "Lifetimes", limit: Size | None = None, device: Device | str = "cpu"
) -> Replay:
    """Allocates and frees every buffer in order, in a fresh arena, up to the first refusal.

    The memory is never touched, so a trace may be larger than this machine; but if the system
    itself refuses a buffer there is no answer, and OutOfMemoryError is raised.
    """
    from allocator.planning._held import events_in_order, root_lives
    from allocator.planning._lifetimes import require_lifetimes

    require_lifetimes(lifetimes)
    if (lifetimes.fixed >= 0).any() or len(lifetimes.gaps):
        message = "allocator: a replay ignores fixed offsets and gaps, since an arena has neither"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    rows, lower, upper = root_lives(lifetimes)
    sizes, alignments = lifetimes.size[rows].tolist(), lifetimes.alignment[rows].tolist()

    arena = Arena(device, limit, idle_delay=None)
    live: dict[int, object] = {}
    for is_birth, i in events_in_order(lower, upper):
        if not is_birth:
            del live[i]
            continue
        try:
            live[i] = arena.allocate(sizes[i], alignments[i])
        except OutOfMemoryError as error:
            stats = arena.stats()
            if arena.device == Device("cpu") and not _limit_refuses(arena, sizes[i], alignments[i]):
                raise OutOfMemoryError(f"this machine cannot replay it: {error}") from None
            return Replay(stats, int(rows[i]), str(error))
        except ValueError as error:
            raise ValueError(lifetimes._explain(f"buffer #{rows[i]}: {error}")) from None
    return Replay(arena.stats())


def _limit_refuses(arena: Arena, size: int, alignment: int) -> bool:
    """Whether the limit, and not the system, is why a request failed. This removes the limit."""
    if arena.limit is None:
        return False
    if arena.stats().live_bytes + size > arena.limit:
        return True
    arena.limit = None
    try:
        arena.allocate(size, alignment).close()
    except OutOfMemoryError:
        return False
    return True
