"""Makes NumPy, PyTorch, ONNX Runtime and CuPy draw on an arena."""

from allocator.hooks._onnxruntime import onnxruntime_options
from allocator.hooks._refusal import is_out_of_memory
from allocator.hooks._routes import Hook, install, status, uninstall, using

__all__ = [
    "Hook",
    "install",
    "is_out_of_memory",
    "onnxruntime_options",
    "status",
    "uninstall",
    "using",
]
