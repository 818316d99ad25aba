import json
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import GiB, KiB, MiB, fill, is_filled

from allocator import Arena, OutOfMemoryError, default_arena

SIZES = st.integers(0, 23).flatmap(lambda bits: st.integers(0, 1 << bits))


class ArenaAgainstModel(RuleBasedStateMachine):
    """The model is a list of live buffers, each with a byte of its own."""

    def __init__(self):
        super().__init__()
        self.arena = Arena(limit=32 * MiB)
        self.live = []
        self.peak = self.allocations = self.failures = 0

    def live_bytes(self):
        return sum(buffer.nbytes for buffer, _ in self.live)

    @rule(size=SIZES, power=st.integers(0, 21), zeroed=st.booleans(), byte=st.integers(1, 255))
    def allocate(self, size, power, zeroed, byte):
        try:
            buffer = self.arena.allocate(size, 1 << power, zeroed=zeroed)
        except OutOfMemoryError:
            self.failures += 1
            # Fine pages are 64 KiB, and this could have been served from them.
            assert self.arena.stats().reserved_bytes + size + 128 * KiB > self.arena.limit
            return
        assert buffer.ptr % max(64, 1 << power) == 0
        assert not zeroed or is_filled(buffer, 0)
        self.live.append((fill(buffer, byte), byte))
        self.allocations += size != 0
        self.peak = max(self.peak, self.live_bytes())

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 1000))
    def free(self, choice):
        buffer, byte = self.live.pop(choice % len(self.live))
        assert is_filled(buffer, byte)
        buffer.close()

    @rule()
    def trim(self):
        before = self.arena.stats().reserved_bytes
        assert self.arena.trim() == before - self.arena.stats().reserved_bytes

    @rule(spare=SIZES)
    def change_limit(self, spare):
        self.arena.limit = self.arena.stats().reserved_bytes + spare

    @invariant()
    def counts_agree(self):
        stats = self.arena.stats()
        assert (stats.live_bytes, stats.peak_live_bytes) == (self.live_bytes(), self.peak)
        assert (stats.allocations, stats.failures) == (self.allocations, self.failures)
        assert stats.live_bytes <= stats.reserved_bytes <= self.arena.limit

    def teardown(self):
        while self.live:
            self.free(0)
        self.arena.trim()
        assert self.arena.stats().reserved_bytes == 0


TestArenaAgainstModel = ArenaAgainstModel.TestCase
TestArenaAgainstModel.settings = settings(derandomize=True, deadline=None, max_examples=150)


def test_neighbouring_holes_merge_and_the_tightest_is_taken(arena):
    a, b, c, d, e, _last = (arena.allocate(size * MiB) for size in (8, 8, 8, 6, 8, 8))
    first, tight = a.ptr, d.ptr
    for buffer in (a, b, d):
        buffer.close()
    snug = arena.allocate(5 * MiB)
    assert (snug.ptr, arena.allocate(16 * MiB).ptr) == (tight, first)
    assert c.ptr < snug.ptr < e.ptr


def test_idle_pages_move_to_a_block_that_fits_no_hole(arena):
    blocks = [fill(arena.allocate(8 * MiB), i) for i in range(16)]
    survivors = blocks[1::2]
    del blocks
    large = fill(arena.allocate(64 * MiB), 99)
    stats = arena.stats()
    assert stats.peak_reserved_bytes <= 130 * MiB
    assert stats.moved_bytes + stats.released_bytes >= 62 * MiB
    assert is_filled(large, 99)
    assert all(is_filled(buffer, 2 * i + 1) for i, buffer in enumerate(survivors))


def test_exhaustion_names_the_figures_and_the_arena_goes_on():
    arena = Arena(limit="64MiB")
    held = fill(arena.allocate("40MiB"), 7)
    message = "cpu cannot allocate 30 MiB: 40 MiB live, 40 MiB reserved, limit 64 MiB"
    with pytest.raises(MemoryError, match=message) as caught:
        arena.allocate("30MiB")
    assert caught.type is OutOfMemoryError
    assert arena.allocate("24MiB").nbytes == 24 * MiB
    assert is_filled(held, 7)
    assert arena.stats().failures == 1


def test_idle_memory_of_any_size_is_reclaimed_before_a_refusal():
    arena = Arena(limit="32MiB")
    for size in (100, 20 * KiB, 100 * KiB, MiB):
        blocks = [arena.allocate(size) for _ in range(min(16 * MiB // size, 5000))]
        del blocks
        assert arena.allocate("32MiB").nbytes == 32 * MiB


@pytest.mark.parametrize("size", [2**46, 2**62, 2**63 - 1])
def test_an_absurd_size_is_refused_and_leaves_nothing_reserved(arena, size):
    with pytest.raises(OutOfMemoryError, match="the system refused"):
        arena.allocate(size)
    assert arena.stats().reserved_bytes == 0


@pytest.mark.parametrize("alignment", [0, -64, 48, 4 * MiB, 2**70, "lots"])
def test_a_bad_alignment_is_named_and_changes_nothing(arena, alignment):
    with pytest.raises(ValueError, match="alignment"):
        arena.allocate(100, alignment)
    assert arena.stats() == Arena().stats()


def test_the_limit_can_be_changed_but_not_below_what_is_live():
    arena = Arena(limit="16MiB")
    held = arena.allocate("12MiB")
    arena.limit = None
    arena.allocate("100MiB").close()
    arena.limit = "12MiB"
    assert arena.stats().reserved_bytes == held.nbytes
    with pytest.raises(OutOfMemoryError, match="cannot lower its limit to 8 MiB: 12 MiB live"):
        arena.limit = "8MiB"
    assert arena.limit == 12 * MiB


@pytest.mark.parametrize("delay", [-1, float("nan"), "5s"])
def test_a_bad_idle_delay_is_refused(arena, delay):
    with pytest.raises((TypeError, ValueError), match="idle delay"):
        arena.idle_delay = delay
    assert arena.idle_delay == 5


def test_statistics_read_well_and_peaks_can_be_reset():
    arena = Arena(limit=GiB)
    arena.allocate("96MiB").close()
    held = arena.allocate("8MiB")
    assert repr(arena.stats()) == (
        "<Stats: live 8 MiB (peak 96 MiB), reserved 96 MiB (peak 96 MiB), limit 1 GiB, "
        "allocations 2, failures 0>"
    )
    assert arena.trim() == 88 * MiB
    arena.reset_peaks()
    metrics = json.loads(json.dumps(arena.stats().as_dict()))
    assert metrics["peak_live_bytes"] == metrics["peak_reserved_bytes"] == held.nbytes
    assert {type(value) for value in metrics.values()} == {int}


def test_live_bytes_are_exact_when_other_threads_free(arena):
    blocks = [arena.allocate(size) for size in range(1, 3000)]
    threads = [
        threading.Thread(target=lambda i=i: [buffer.close() for buffer in blocks[i:-1:4]])
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert arena.stats().live_bytes == 2999


def test_there_is_one_default_arena():
    assert default_arena() is default_arena("Cpu:0")
