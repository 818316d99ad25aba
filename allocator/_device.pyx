"""Places where memory lives. The table behind them is the core's."""

import operator
import os

cimport cython

from allocator cimport capi
from allocator._private cimport allocator_private_use_driver
from allocator.capi cimport allocator_device, check


@cython.final
cdef class Device:
    """A kind of memory and an index: `cpu`, `cuda:N`, `cuda_pinned:N`, `rocm:N`, `rocm_pinned:N`.

    Immutable and hashable. Naming a device does not need the hardware.
    """

    def __cinit__(self, name="cpu"):
        if isinstance(name, Device):
            self.value = (<Device>name).value
        else:
            if type(name).__module__ == "torch":
                name = str(name)
            check(capi.allocator_device_parse(c_string(name, "device"), &self.value))

    @property
    def kind(self):
        return str(self).partition(":")[0]

    @property
    def index(self):
        return capi.ALLOCATOR_DEVICE_INDEX(self.value)

    def __str__(self):
        cdef char[capi.ALLOCATOR_DEVICE_NAME_SIZE] name
        check(capi.allocator_device_name(self.value, name))
        return name.decode()

    def __repr__(self):
        return f"Device({str(self)!r})"

    def __eq__(self, other):
        if not isinstance(other, Device):
            return NotImplemented
        return self.value == (<Device>other).value

    def __hash__(self):
        return self.value

    def __reduce__(self):
        return Device, (str(self),)


def device_for(provider, memory_type=0, index=0):
    """Where `provider`, running on GPU `index`, keeps memory of a `MemoryType`."""
    cdef allocator_device value
    check(capi.allocator_device_for(
        c_string(provider, "provider"), c_int(memory_type, "memory type"),
        c_int(index, "device index"), &value))
    return wrap_device(value)


def describe(device):
    """What an arena would find there; raises DeviceUnavailableError if none can serve it."""
    cdef capi.allocator_device_info info
    info.struct_size = sizeof(info)
    check(capi.allocator_device_describe(as_device(device).value, &info))
    return {
        "memory_bytes": info.memory_bytes,
        "huge_pages": bool(info.huge_pages),
        "page_moves": bool(info.page_moves),
    }


def use_driver(vendor, path):
    """Has a vendor's new arenas load the library at `path`, or with None the system's.

    Its default arenas are dropped, and the others make no further call to their driver.
    """
    from allocator._arena import forget_default_arenas
    forget_default_arenas(vendor)
    cdef allocator_device gpu = Device(vendor).value
    cdef bytes name = b"" if path is None else os.fsencode(path)
    cdef const char* text = name
    with nogil:
        check(allocator_private_use_driver(gpu, text))


cdef bint is_on_host(allocator_device device) noexcept:
    return device == capi.ALLOCATOR_CPU or gpu_of(device) != device


cdef allocator_device gpu_of(allocator_device device) noexcept:
    """For pinned memory the device memory beside it; any other device is itself."""
    cdef int index = capi.ALLOCATOR_DEVICE_INDEX(device)
    if capi.ALLOCATOR_DEVICE_KIND(device) == capi.ALLOCATOR_KIND_CUDA_PINNED:
        return capi.ALLOCATOR_DEVICE(capi.ALLOCATOR_KIND_CUDA, index)
    if capi.ALLOCATOR_DEVICE_KIND(device) == capi.ALLOCATOR_KIND_ROCM_PINNED:
        return capi.ALLOCATOR_DEVICE(capi.ALLOCATOR_KIND_ROCM, index)
    return device


cdef Device wrap_device(allocator_device value):
    cdef Device device = Device()
    device.value = value
    return device


cdef Device as_device(device):
    return device if isinstance(device, Device) else Device(device)


cdef bytes c_string(name, str what):
    if not isinstance(name, str):
        raise TypeError(f"a {what} is named by a string such as 'cpu', not {type(name).__name__}")
    # The name is escaped, so that a null cannot cut the name short.
    return name.encode("unicode_escape")


cdef int c_int(number, str what) except? -1:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"a {what} is an integer, not {number!r:.60}") from None
    except OverflowError:
        raise ValueError(f"the {what} is out of range") from None
