import enum


class MemoryType(enum.IntEnum):
    """The role in which an operator asks for memory. The values are ONNX Runtime's."""

    #: The host reads or writes it at once.
    CPU_INPUT = -2
    #: It is for the host, but the device may still be writing it.
    CPU_OUTPUT = -1
    #: The provider's own memory.
    DEFAULT = 0
