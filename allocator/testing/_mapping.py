"""A check of a framework's own mapping from memory types to devices."""

from collections.abc import Callable

import numpy as np

from allocator import Arena, Device, MemoryType, copy, device_for
from allocator.testing._gpu import simulate

_SHAPE = [16, 256, 128]


def check_memory_types(
    mapping: Callable[[str, MemoryType, int], Device | str], provider: str = "cuda", index: int = 0
) -> list[int]:
    """Checks, on a simulated GPU, that the host cannot read a shape before its copy has arrived.

    `mapping(provider, memory_type, index)` is the framework's own `device_for`. An operator
    computes a shape on a busy stream and copies it to CPU_INPUT memory, which the host reads at
    once. Returns what the host read, or raises AssertionError with that and the simulator's reason.
    """
    gpu_memory = device_for(provider, MemoryType.DEFAULT, index)
    if gpu_memory == Device("cpu"):
        raise ValueError(f"provider {provider!r} has no GPU to simulate")
    places = {role: Device(mapping(provider, role, index)) for role in MemoryType}
    if places[MemoryType.DEFAULT] != gpu_memory:
        raise AssertionError(f"DEFAULT is mapped to {places[MemoryType.DEFAULT]}, not {gpu_memory}")
    if places[MemoryType.CPU_INPUT].kind == gpu_memory.kind:
        raise AssertionError(
            f"CPU_INPUT is mapped to {gpu_memory.kind}, which the host cannot read"
        )

    nbytes = 8 * len(_SHAPE)
    with simulate(gpu_memory.kind, devices=index + 1) as gpu:
        stream = gpu.stream(index)
        host = Arena(places[MemoryType.CPU_INPUT], limit="64KiB")
        with host.allocate("64KiB") as mask:
            # The shape will reuse this memory, so a read that comes too early sees these bytes.
            np.asarray(mask)[:] = True
        with (
            Arena(gpu_memory).allocate(nbytes, stream=stream) as computed,
            host.allocate(nbytes) as shape,
        ):
            stream.stall()
            gpu.launch(
                lambda out: np.copyto(out.view(np.int64), _SHAPE),
                stream,
                writes=[computed],
                device=index,
            )
            copy(shape, computed, stream)
            seen: list[int] = np.frombuffer(gpu.host_read(shape), np.int64).tolist()
            stream.release()
        hazards = gpu.hazards
    if seen != _SHAPE or hazards:
        raise AssertionError(
            f"with CPU_INPUT on {places[MemoryType.CPU_INPUT]} the host read {seen}, not {_SHAPE}: "
            + "; ".join(map(str, hazards))
        )
    if places[MemoryType.CPU_OUTPUT] not in (
        Device("cpu"),
        device_for(provider, MemoryType.CPU_OUTPUT, index),
    ):
        raise AssertionError(
            f"CPU_OUTPUT for {gpu_memory} is mapped to {places[MemoryType.CPU_OUTPUT]}"
        )
    return seen
