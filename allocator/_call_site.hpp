// Finds the line of Python code that the calling thread is running.
//
// PyTorch and ONNX Runtime allocate without the GIL, and taking it inside an allocator could
// deadlock. But a thread's own frames do not change while it runs native code, so they are read in
// place, through the interpreter's private header, and no object is made or counted.
#pragma once

#include <Python.h>

#define Py_BUILD_CORE 1
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string_view>

namespace call_site {

inline _PyInterpreterFrame* innermost_frame() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return nullptr;
#if PY_VERSION_HEX >= 0x030d0000
  return thread->current_frame;
#else
  return thread->cframe->current_frame;
#endif
}

/// Hashes the instructions that the innermost frames are running, or gives zero if there is none.
/// It takes three frames, because programs often allocate through a helper or two.
inline uintptr_t identify() {
  uintptr_t hash = 0;
  const _PyInterpreterFrame* frame = innermost_frame();
  for (int depth = 0; depth < 3 && frame != nullptr; ++depth, frame = frame->previous) {
#if PY_VERSION_HEX >= 0x030d0000
    hash = 31 * hash + reinterpret_cast<uintptr_t>(frame->instr_ptr);
#else
    hash = 31 * hash + reinterpret_cast<uintptr_t>(frame->prev_instr);
#endif
  }
  return hash;
}

inline PyCodeObject* code_of(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030d0000
  return _PyFrame_GetCode(frame);
#else
  return frame->f_code;
#endif
}

/// Whether the frame has begun to run Python code, and is not one of the interpreter's own.
inline bool is_real(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030c0000
  if (frame->owner == FRAME_OWNED_BY_CSTACK) return false;
#endif
  return !_PyFrame_IsIncomplete(frame);
}

/// Writes the end of `text` as UTF-8, in at most `room` bytes, with no control characters.
inline char* write_tail(char* out, PyObject* text, Py_ssize_t room) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(text);
  const Py_ssize_t fitting = PyUnicode_IS_ASCII(text) ? room : room / 4;
  for (Py_ssize_t i = std::max<Py_ssize_t>(length - fitting, 0); i < length; ++i) {
    Py_UCS4 c = PyUnicode_READ_CHAR(text, i);
    if (c < ' ' || Py_UNICODE_IS_SURROGATE(c)) c = '?';
    int following = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    *out++ = static_cast<char>(following == 0 ? c : 0xff80 >> following | c >> 6 * following);
    while (following-- > 0) *out++ = static_cast<char>(0x80 | (c >> 6 * following & 0x3f));
  }
  return out;
}

inline bool is_in_a_framework(PyObject* file) {
  char tail[512];
  const std::string_view path =
      PyUnicode_IS_ASCII(file) ? std::string_view(static_cast<const char*>(PyUnicode_DATA(file)),
                                                  PyUnicode_GET_LENGTH(file))
                               : std::string_view(tail, write_tail(tail, file, sizeof tail) - tail);
  // The import machinery and our wrappers of framework functions are not the user's code either.
  if (path.substr(0, 8) == "<frozen ") return true;
  if (path.find("/allocator/hooks/_") != path.npos) return true;
  constexpr std::string_view kFolder = "-packages/";
  const size_t found = path.rfind(kFolder);
  if (found == path.npos) return false;
  std::string_view package = path.substr(found + kFolder.size());
  package = package.substr(0, package.find('/'));
  return package == "numpy" || package == "torch" || package == "onnxruntime";
}

/// Writes "file:line in function" for the innermost frame outside the frameworks.
inline size_t describe(char* text, size_t capacity) {
  _PyInterpreterFrame* chosen = nullptr;
  for (_PyInterpreterFrame* frame = innermost_frame(); frame != nullptr; frame = frame->previous) {
    if (!is_real(frame)) continue;
    chosen = frame;
    if (!is_in_a_framework(code_of(frame)->co_filename)) break;
  }
  if (chosen == nullptr) return 0;

  constexpr size_t kLineRoom = 20;
  const auto room = static_cast<Py_ssize_t>(capacity - kLineRoom);
  PyCodeObject* code = code_of(chosen);
  const int offset = _PyInterpreterFrame_LASTI(chosen) * static_cast<int>(sizeof(_Py_CODEUNIT));
  char* out = write_tail(text, code->co_filename, room / 4 * 3);
  out += std::snprintf(out, kLineRoom, ":%d in ", PyCode_Addr2Line(code, offset));
  return write_tail(out, code->co_name, room / 4) - text;
}

}  // namespace call_site
