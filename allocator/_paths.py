"""Where other projects' builds find the headers and the library."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
CORE_LIBRARY = str(_PACKAGE / "lib" / "liballocator.so")


def get_include() -> str:
    """The folder that holds `allocator/allocator.h` and `allocator/allocator.hpp`."""
    installed = _PACKAGE / "include"
    return str(installed if installed.is_dir() else _PACKAGE.parent / "include")


def get_library_dir() -> str:
    """The folder that holds `liballocator.so`."""
    return str(_PACKAGE / "lib")


def get_cmake_dir() -> str:
    """The value of `allocator_DIR` for CMake's `find_package(allocator)`."""
    return str(_PACKAGE / "lib" / "cmake" / "allocator")
