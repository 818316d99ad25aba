"""Builds the core as a plain shared library, then the Cython modules that link to it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CORE = "allocator.lib.liballocator"
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
WARNINGS = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("ALLOCATOR_WERROR") else [])]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).rglob(pattern))


def core() -> Extension:
    return Extension(
        CORE,
        files("src", "*.cpp"),
        include_dirs=["include", "src"],
        depends=[*files("include", "*.h*"), *files("src", "*.h*"), "src/abi/exports.map"],
        libraries=["dl"],
        # Python's own flags ask for wrapping arithmetic, which the core does not need.
        extra_compile_args=[*FLAGS, *WARNINGS, "-Wpedantic", "-fno-wrapv", "-pthread"],
        extra_link_args=[
            "-pthread",
            "-Wl,-soname,liballocator.so,--version-script=src/abi/exports.map,-z,defs,-z,nodelete",
        ],
    )


def binding(source: str) -> Extension:
    parts = Path(source).with_suffix("").parts
    return Extension(
        ".".join(parts),
        [source],
        language="c++",
        include_dirs=["include", "src", "allocator"],
        depends=[*files("include", "*.h"), *files("allocator", "*.hpp"), "src/hooks/hooks.h"],
        libraries=["allocator"],
        extra_compile_args=FLAGS + WARNINGS,
        extra_link_args=["-Wl,-rpath,$ORIGIN/" + "../" * (len(parts) - 2) + "lib"],
    )


class BuildExtensions(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("liballocator"):
            return str(Path(*fullname.split("."))) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        # Some interpreters would leave their own library folder in our search path.
        for name in ("linker_so", "linker_so_cxx"):
            command = getattr(self.compiler, name, [])
            command[:] = [word for word in command if not word.startswith("-Wl,-rpath")]
        library, *bindings = self.extensions
        self.build_with_every_core(library)
        for extension in bindings:
            extension.library_dirs.append(str(Path(self.build_lib, "allocator", "lib")))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_extension, bindings))

    def build_with_every_core(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.compiler.compile = lambda sources, **options: list(
                pool.map(lambda source: compile_in_turn([source], **options)[0], sources)
            )
            self.build_extension(extension)
        del self.compiler.compile


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("include", str(Path(self.build_lib, "allocator", "include")))


header = Path("include/allocator/allocator.h").read_text()
setup(
    version=re.findall(r'define ALLOCATOR_VERSION "(.+)"', header)[0],
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPython},
    ext_modules=[
        core(),
        *cythonize(
            [binding(source) for source in files("allocator", "*.pyx")],
            build_dir="build/cython",
            compiler_directives={"language_level": 3, "auto_pickle": False, "autotestdict": False},
        ),
    ],
)
