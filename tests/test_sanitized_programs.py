"""A program built with AddressSanitizer is checked, though the library that it loads is plain."""

import pytest
from flavours import launcher
from support import run

import allocator

PROGRAM = r"""
#include <allocator/allocator.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char** argv) {
  const char* misuse = argv[1];
  allocator_arena* arena;
  void* block;
  allocator_arena_default(ALLOCATOR_CPU, &arena);
  for (int reuse = 0; reuse < 3; ++reuse) {
    allocator_allocate(arena, 100, 0, ALLOCATOR_STREAM_DEFAULT, &block);
    memset(block, 1, 100);
    allocator_free(arena, block, ALLOCATOR_STREAM_OWN);
  }
  if (strcmp(misuse, "read_after_free") == 0) return *(volatile char*)block;

  allocator_allocate(arena, 100, 0, ALLOCATOR_STREAM_DEFAULT, &block);
  ((volatile char*)block)[strcmp(misuse, "overrun") == 0 ? 100 : 99] = 1;
  *(void**)block = malloc(10);  /* no leak: the block points to it */
  return 0;
}
"""


@pytest.fixture(scope="module")
def run_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("sanitized") / "program"
    folder = allocator.get_library_dir()
    linking = f"-L{folder}", f"-Wl,-rpath,{folder}", "-lallocator"
    compiler = "gcc", "-fsanitize=address", f"-I{allocator.get_include()}", "-xc", "-"
    run(*compiler, "-o", program, *linking, input=PROGRAM)
    return lambda misuse, status: run(*launcher("address"), program, misuse, status=status).stderr


def test_a_sound_program_gets_no_report(run_program):
    assert run_program("nothing", status=0) == ""


@pytest.mark.parametrize(("misuse", "access"), [("overrun", "WRITE"), ("read_after_free", "READ")])
def test_misuse_is_caught_where_it_happens(run_program, misuse, access):
    report = run_program(misuse, status=1)
    assert "use-after-poison" in report
    assert f"{access} of size 1" in report
