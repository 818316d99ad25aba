"""Memory with an owner, shared without copies through the buffer protocol and DLPack."""

import operator

cimport cython
from cpython cimport buffer as protocol
from libc.stdint cimport int32_t, uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from allocator cimport capi
from allocator._device cimport wrap_device
from allocator._dlpack cimport from_capsule, to_capsule
from allocator._memory cimport Memory, Owner, own_block
from allocator.capi cimport allocator_arena, allocator_stream, check

from allocator._layout import element_named, fit, of_bytes


@cython.final
@cython.internal
cdef class Loan:
    """What a user of the buffer protocol holds in place of the buffer, so as to outlive close()."""

    cdef Owner owner
    cdef vector[Py_ssize_t] dimensions


@cython.final
cdef class Buffer:
    """Memory from `Arena.allocate` or `from_dlpack`, or a typed view of it.

    The memory is freed when every buffer, array and tensor over it has been closed or dropped.
    """

    def __init__(self):
        raise TypeError("buffers come from Arena.allocate() and from_dlpack()")

    @property
    def ptr(self):
        """The address of the first element."""
        return <uintptr_t>self.open_memory().data

    @property
    def device(self):
        return wrap_device(self.memory.device)

    @property
    def dtype(self):
        return self.layout().element.name

    @property
    def shape(self):
        return self.layout().shape

    @property
    def strides(self):
        """In bytes, as NumPy's are."""
        return self.layout().byte_strides

    @property
    def readonly(self):
        return self.memory.readonly

    @property
    def closed(self):
        return not self.is_open

    def close(self):
        """Lets go of the memory. Views, arrays and tensors made from this buffer stay valid."""
        self.is_open = False
        self.memory.owner.reset()

    def view(self, dtype, shape=None, *, offset=0):
        """The bytes from `offset` on, as `dtype` and `shape`. One length may be -1."""
        cdef Memory memory = self.open_memory()[0]
        if not self.layout().is_dense:
            raise ValueError("only a contiguous buffer can be viewed as another type or shape")
        element = element_named(dtype)
        offset = operator.index(offset)
        if not 0 <= offset <= self.nbytes:
            raise ValueError(f"offset {offset} is outside the buffer of {self.nbytes} bytes")
        memory.data += <Py_ssize_t>offset
        if <uintptr_t>memory.data % element.size:
            raise ValueError(f"offset {offset} is not aligned for {element.name}")
        return make_view(memory, fit(element, shape, self.nbytes - offset))

    def __enter__(self):
        self.open_memory()
        return self

    def __exit__(self, *exception):
        self.close()

    def __repr__(self):
        where = f"at {self.ptr:#x}" if self.is_open else "closed"
        return f"<Buffer: {self.dtype} {self.shape} on {self.device}, {where}>"

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Memory memory = self.open_memory()[0]
        layout = self.layout()
        if layout.element.format is None:
            raise BufferError(f"the buffer protocol has no {self.dtype}; use DLPack")
        if memory.readonly and flags & protocol.PyBUF_WRITABLE:
            raise BufferError("the buffer is read-only")
        if not has_order(layout, flags):
            raise BufferError("the buffer is not contiguous in the order that was asked for")

        # This is how np.ndarray(buffer=...) asks. It ends the loan at once, and holds only us.
        if flags & ~protocol.PyBUF_WRITABLE == protocol.PyBUF_ANY_CONTIGUOUS:
            self.held_until_dropped = memory.owner
        cdef Loan loan = Loan.__new__(Loan)
        loan.owner = memory.owner
        loan.dimensions = layout.shape + layout.byte_strides
        view.obj = loan
        view.internal = NULL
        view.buf = memory.data
        view.len = self.nbytes
        view.readonly = memory.readonly
        view.itemsize = layout.element.size
        view.format = NULL
        view.shape = view.strides = view.suboffsets = NULL
        view.ndim = 1
        if flags & protocol.PyBUF_FORMAT:
            format = layout.element.format  # lives as long as the module
            view.format = format
        if asks_for(flags, protocol.PyBUF_ND):
            view.ndim = len(layout.shape)
            view.shape = loan.dimensions.data()
        if asks_for(flags, protocol.PyBUF_STRIDES):
            view.strides = loan.dimensions.data() + view.ndim

    def __releasebuffer__(self, Py_buffer* view):
        pass  # being here makes np.frombuffer hold the loan

    def __array__(self, dtype=None, copy=None):
        # NumPy hides the buffer protocol's errors, and would wrap us in an array of objects.
        import numpy
        convert = numpy.array if copy else numpy.asarray
        return convert(memoryview(self), dtype)

    def __dlpack_device__(self):
        cdef int32_t device_type, device_id
        check(capi.allocator_device_to_dlpack(self.memory.device, &device_type, &device_id))
        return device_type, device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream is not None and stream != -1:
            raise ValueError(f"{self.device} memory has no streams: pass stream=None")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"a buffer on {self.device} is not on DLPack device {dl_device}")
        versioned = max_version is not None and max_version[0] >= 1
        cdef Buffer source = self.copy() if copy else self
        layout = source.layout()
        return to_capsule(source.open_memory()[0], layout, versioned, source is not self)

    cdef object layout(self):
        return of_bytes(self.nbytes) if self.typed_layout is None else self.typed_layout

    cdef Memory* open_memory(self) except NULL:
        if not self.is_open:
            raise ValueError("the buffer is closed")
        return &self.memory

    cdef Buffer copy(self):
        cdef Memory source = self.open_memory()[0]
        cdef Py_ssize_t low, high
        cdef allocator_arena* arena
        low, high = self.layout().extent
        check(capi.allocator_arena_default(source.device, &arena))
        try:
            block = allocate_buffer(arena, high - low, 0, capi.ALLOCATOR_STREAM_DEFAULT, False)
        finally:
            capi.allocator_arena_release(arena)
        memcpy(block.memory.data, source.data + low, high - low)
        block.memory.data -= low
        return make_view(block.memory, self.layout())


def from_dlpack(tensor):
    """A buffer over the memory of any DLPack producer or capsule, with no copy."""
    cdef Memory memory
    capsule = tensor
    if hasattr(tensor, "__dlpack__"):
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = tensor.__dlpack__()
    layout = from_capsule(capsule, memory)
    return make_view(memory, layout)


cdef Buffer allocate_buffer(
    allocator_arena* arena, size_t size, size_t alignment, allocator_stream stream, bint zeroed
):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef void* block = NULL
    if zeroed:
        with nogil:
            check(capi.allocator_allocate_zeroed(arena, size, alignment, stream, &block))
    else:
        check(capi.allocator_allocate(arena, size, alignment, stream, &block))
    buffer.memory.owner = own_block(arena, block, stream)
    buffer.memory.data = <char*>block
    buffer.memory.device = capi.allocator_arena_device(arena)
    buffer.memory.readonly = False
    buffer.nbytes = size
    buffer.is_open = True
    return buffer


cdef Buffer make_view(const Memory& memory, layout):
    cdef Buffer view = Buffer.__new__(Buffer)
    view.memory = memory
    view.typed_layout = layout
    view.nbytes = layout.nbytes
    view.is_open = True
    return view


cdef bint asks_for(int flags, int request) noexcept:
    return flags & request == request


cdef bint has_order(layout, int flags) except -1:
    if asks_for(flags, protocol.PyBUF_ANY_CONTIGUOUS):
        return layout.is_dense or layout.transposed.is_dense
    if asks_for(flags, protocol.PyBUF_F_CONTIGUOUS):
        return layout.transposed.is_dense
    if asks_for(flags, protocol.PyBUF_C_CONTIGUOUS) or not asks_for(flags, protocol.PyBUF_STRIDES):
        return layout.is_dense
    return True
