"""The order of the layers, and what the library shows to the outside."""

import re
from pathlib import Path

import pytest
from support import ROOT, run

import allocator

OWN_LIBRARIES = ["simulator", "kernels"]
CORE_LAYERS = ["base", "device", "arena", "planning", "trace", "abi", "hooks", *OWN_LIBRARIES]
#: Above the package's own modules, which use none of them.
PYTHON_LAYERS = ["planning", "tracing", "hooks", "testing", "training", "_startup", "cli"]


def test_every_layer_has_its_place():
    assert {folder.name for folder in (ROOT / "src").iterdir()} == set(CORE_LAYERS)
    packages = {path.parent.name for path in ROOT.glob("allocator/*/__init__.py")}
    assert packages <= set(PYTHON_LAYERS)


@pytest.mark.parametrize("layer", CORE_LAYERS)
def test_a_core_layer_includes_only_those_before_it(layer):
    allowed = {"allocator", *CORE_LAYERS[: CORE_LAYERS.index(layer) + 1]}
    for path in (ROOT / "src" / layer).iterdir():
        assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= allowed, path


@pytest.mark.parametrize("layer", OWN_LIBRARIES)
def test_a_library_of_its_own_shares_no_code_with_the_core(layer):
    for path in (ROOT / "src" / layer).iterdir():
        assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= {"base", layer}, path


def test_a_python_layer_imports_only_those_before_it():
    package = ROOT / "allocator"
    for path in (*package.rglob("*.py"), *package.rglob("*.pyx")):
        layer = path.relative_to(package).parts[0].partition(".")[0]
        if layer in ("__init__", "__main__"):
            continue
        later = PYTHON_LAYERS[PYTHON_LAYERS.index(layer) + 1 if layer in PYTHON_LAYERS else 0 :]
        imports = re.findall(r"(?:from|import) allocator\b(.*)", path.read_text())
        assert not set(re.findall(r"\w+", " ".join(imports))) & set(later), path


def declared_in(path, prefix="allocator"):
    return set(re.findall(rf"\b({prefix}_\w+)\(", Path(ROOT, path).read_text()))


def test_the_library_exports_its_c_abi_alone_and_needs_no_python():
    library = Path(allocator.get_library_dir(), "liballocator.so")
    exported = set(run("nm", "-Dj", "--defined-only", library).stdout.split())
    declared = declared_in("include/allocator/allocator.h") | declared_in("src/hooks/hooks.h")
    assert exported == declared | {"RegisterCustomOps"}
    assert "Py" not in run("nm", "-Dj", "--undefined-only", library).stdout


def test_the_kernels_export_their_header_alone_and_need_neither_python_nor_openmp():
    library = Path(allocator.get_library_dir(), "liballocator_kernels.so")
    exported = set(run("nm", "-Dj", "--defined-only", library).stdout.split())
    assert exported == declared_in("src/kernels/kernels.h", "kernel")
    assert not re.search("Py|GOMP|omp_", run("nm", "-Dj", "--undefined-only", library).stdout)


def test_cython_sees_the_whole_c_abi():
    assert declared_in("allocator/capi.pxd") == declared_in("include/allocator/allocator.h")
