"""Recognises our refusal in the forms that frameworks give it."""

from allocator._errors import OutOfMemoryError
from allocator.hooks import _native

#: This must equal kRefusalPrefix in src/hooks/route.hpp.
PREFIX = "allocator: out of memory: "

# In a few places, such as `resize` and the work space of a sort, NumPy has its own fixed words.
# We count such an error as ours only once the arena has refused NumPy in one of those places.
_NUMPYS_WORDS = ("", "cannot allocate memory for array")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or its cause, is an arena's refusal in any framework's form."""
    seen = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, OutOfMemoryError) or PREFIX in str(cause):
            return True
        if type(cause) is MemoryError and str(cause) in _NUMPYS_WORDS:
            return _native.unclaimed_numpy_refusals() > 0
        seen.append(cause)
        cause = getattr(cause, "__cause__", None)
    return False
