"""PyTorch: the storage of every CUDA or ROCm tensor. It cannot be taken out again."""

import ctypes
from types import ModuleType

from allocator._paths import CORE_LIBRARY
from allocator.hooks import _native, _torch

OLDEST, NEWEST = _torch.OLDEST, _torch.NEWEST

_PREFIX = "allocator_private_torch_"


def attach(torch: ModuleType) -> None:
    if not (torch.version.cuda or torch.version.hip):
        raise RuntimeError("this build has no GPU support")
    if torch.cuda.is_initialized():
        raise RuntimeError("it has started using the GPU already; install the hook first")
    library = ctypes.CDLL(CORE_LIBRARY)

    def address_of(name: str) -> int | None:
        return ctypes.cast(library[_PREFIX + name], ctypes.c_void_p).value

    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        CORE_LIBRARY, _PREFIX + "allocate", _PREFIX + "free"
    )
    # Without our record_stream function, memory would be reused while another stream uses it.
    pluggable.allocator().set_record_stream_fn(address_of("record_stream"))
    pluggable.allocator().set_reset_fn(address_of("empty_cache"))
    _native.set_torch_gpu(is_hip=bool(torch.version.hip))
    torch.cuda.memory.change_current_allocator(pluggable)
