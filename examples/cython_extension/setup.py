"""With allocator installed: python setup.py build_ext --inplace"""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

import allocator

extension = Extension(
    "edit_distance",
    ["edit_distance.pyx"],
    include_dirs=[allocator.get_include()],
    library_dirs=[allocator.get_library_dir()],
    runtime_library_dirs=[allocator.get_library_dir()],
    libraries=["allocator"],
)
# Cython looks on sys.path for allocator/capi.pxd, where an editable install does not appear.
package_parent = str(Path(allocator.__file__).parents[1])
setup(ext_modules=cythonize(extension, include_path=[package_parent], build_dir="build"))
