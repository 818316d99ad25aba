"""Records the lifetimes of an arena's blocks, and answers questions about them.

Recording imports no NumPy, so that a traced program decides when that happens.
"""

from allocator.tracing._record import Trace, record
from allocator.tracing._replay import Replay, replay
from allocator.tracing._report import report

__all__ = ["Replay", "Trace", "record", "replay", "report"]
