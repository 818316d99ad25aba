"""Caps on time and memory, for a process that exists only to be tested."""

import contextlib
import math
import resource
import time

import pytest
from support import MiB, proc_bytes


@contextlib.contextmanager
def capped(room=64 * MiB, seconds=2):
    """Allows `room` more bytes of addresses, and kills the process after more CPU `seconds`."""
    caps = {
        resource.RLIMIT_AS: proc_bytes("VmSize") + room,
        resource.RLIMIT_CPU: math.ceil(time.process_time()) + seconds,
    }
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        resource.setrlimit(kind, (cap, before[kind][1]))
    try:
        yield
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)


@contextlib.contextmanager
def quick_refusal(cause, error=ValueError, **caps):
    with pytest.raises(error, match=cause) as caught, capped(**caps):
        yield
    assert len(str(caught.value)) < 1000
