"""Binds the core's recorder, and gives it Python's call sites."""

import os

cimport cython

from allocator cimport _private as core
from allocator._arena cimport Arena
from allocator.capi cimport check


cdef extern from "_call_site.hpp" nogil:
    size_t describe_site "call_site::describe"(char* text, size_t capacity) noexcept


@cython.final
@cython.no_gc_clear
cdef class Recording:
    """`role` names a `Recorder::Role` of src/trace/recorder.hpp."""

    cdef Arena arena
    cdef void* recording
    cdef str path

    def __cinit__(self, Arena arena not None, str path, str role):
        self.arena, self.path = arena, path
        check(core.allocator_private_start_recording(
            arena.arena, os.fsencode(path), ("alone", "parent", "worker").index(role),
            describe_site, &self.recording))

    def __dealloc__(self):
        self.end()

    def stop(self):
        """Raises OSError if the file could not be written to the end."""
        if error := self.end():
            raise OSError(error, f"the trace is cut short: {os.strerror(error)}", self.path)

    cdef int end(self) noexcept:
        cdef void* recording = self.recording
        self.recording = NULL
        if recording == NULL:
            return 0
        return core.allocator_private_stop_recording(self.arena.arena, recording)
