"""Makes each system call fail in turn. `failing_calls.cpp` checks what must still hold."""

import pytest
from flavours import run_program
from markers import full

SYSTEM_CALLS = ["mmap", "mremap", "madvise", "mprotect", "munmap"]
MODES = ["once", "onward"]
QUICK_ONCE = ["once", full("onward")]


def calls_made(*words, flavour="plain"):
    return int(run_program(flavour, "failing_calls", *words).stdout)


@pytest.mark.parametrize("mode", QUICK_ONCE)
@pytest.mark.parametrize("call", [*SYSTEM_CALLS, "pthread_create", "malloc", full("any")])
def test_the_host_arena_survives_each_failing_call(call, mode):
    assert calls_made("host", call, mode) > 0


@pytest.mark.parametrize("mode", QUICK_ONCE)
@pytest.mark.parametrize("target", ["unmapped", "taken"])
@pytest.mark.parametrize("call", ["mmap", "mremap"])
def test_a_call_that_fails_after_unmapping_its_target_harms_nobody(call, mode, target):
    assert calls_made("host", call, mode, target) > 0


@pytest.mark.parametrize("mode", MODES)
def test_blocks_outlive_their_arena_although_membarrier_fails(mode):
    assert calls_made("outliving", "membarrier", mode) > 0


def test_idle_memory_goes_back_although_its_thread_could_not_start_at_first():
    assert calls_made("idling", "pthread_create", "onward") > 0


@pytest.mark.parametrize("call", ["mmap", "mremap"])
def test_a_refused_trial_move_leaves_no_mapping_behind(call):
    assert calls_made("probe", call, "once") == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("subject", ["planner", full("debug"), full("region"), full("vendor")])
def test_the_rest_survives_each_failing_malloc(subject, mode):
    assert calls_made(subject, "malloc", mode) > 50


@pytest.mark.full
@pytest.mark.parametrize("subject", ["host", "debug", "region", "vendor", "planner"])
def test_no_failure_leaks_or_touches_what_it_should_not(subject):
    assert calls_made(subject, "any", "once", flavour="address") > 50


@pytest.mark.parametrize("call", ["mmap", full("any")])
def test_the_host_arena_survives_each_failing_call_under_ulimit_v(call):
    assert calls_made("scarce", call, "once") > 0
