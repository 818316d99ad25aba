#include "hooks/loaded_library.hpp"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.hpp"
#include "device/host_system.hpp"

namespace allocator::core {
namespace {

struct Segments {
  uintptr_t address;
  /// These are for the library that has the address.
  Interval all = {};
  int protection = 0;
};

Segments segments_around(uintptr_t address) {
  Segments found{address};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* context) {
        Segments& result = *static_cast<Segments*>(context);
        Interval all{UINTPTR_MAX, 0};
        bool is_read_only = false;
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const ElfW(Phdr) & header = library->dlpi_phdr[i];
          const uintptr_t begin = library->dlpi_addr + header.p_vaddr;
          Interval segment{begin, begin + header.p_memsz};
          // The loader protects only the pages that this segment reaches the end of.
          if (header.p_type == PT_GNU_RELRO)
            segment.end = align_down(segment.end, host::page_size());
          const bool has_address = segment.contains({result.address, result.address + 1});
          is_read_only |= header.p_type == PT_GNU_RELRO && has_address;
          if (header.p_type != PT_LOAD) continue;
          all = {std::min(all.begin, segment.begin), std::max(all.end, segment.end)};
          if (has_address) {
            result.protection = PROT_READ | (header.p_flags & PF_W ? PROT_WRITE : 0) |
                                (header.p_flags & PF_X ? PROT_EXEC : 0);
          }
        }
        if (result.protection == 0) return 0;
        if (is_read_only) result.protection = PROT_READ;
        result.all = all;
        return 1;
      },
      &found);
  return found;
}

/// Other threads may be reading the word, or running code on its page.
void overwrite(uintptr_t address, uintptr_t value) {
  const int protection = segments_around(address).protection;
  void* page = as_pointer(align_down(address, host::page_size()));
  if (protection == 0 || mprotect(page, host::page_size(), protection | PROT_WRITE) != 0)
    reject("the system does not let us change a library's symbols");
  __atomic_store_n(static_cast<uintptr_t*>(as_pointer(address)), value, __ATOMIC_RELEASE);
  mprotect(page, host::page_size(), protection);
}

}  // namespace

LoadedLibrary::LoadedLibrary(void* handle) {
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, &map_) != 0)
    reject("the library is not loaded");
}

Interval LoadedLibrary::addresses_around(uintptr_t address) noexcept {
  return segments_around(address).all;
}

void LoadedLibrary::redirect_import(const char* name, void* target) const {
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address_in(DT_SYMTAB));
  bool found = false;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* relocations = reinterpret_cast<const ElfW(Rela)*>(address_in(table));
    for (size_t i = 0; i < entry(size) / sizeof *relocations; ++i) {
      const size_t symbol = ELF64_R_SYM(relocations[i].r_info);
      if (symbol == 0 || !has_name(symbols[symbol], name)) continue;
      overwrite(map_->l_addr + relocations[i].r_offset, as_address(target));
      found = true;
    }
  }
  if (!found) reject(std::string("the library does not call ") + name);
}

void LoadedLibrary::redirect_export(const char* name, void* target) const {
  // The dynamic section does not give the table's size, but linkers put the names right after it.
  const auto* symbol = reinterpret_cast<const ElfW(Sym)*>(address_in(DT_SYMTAB));
  for (; as_address(symbol + 1) <= address_in(DT_STRTAB); ++symbol) {
    if (symbol->st_shndx != SHN_UNDEF && has_name(*symbol, name))
      overwrite(as_address(&symbol->st_value), as_address(target) - map_->l_addr);
  }
}

uintptr_t LoadedLibrary::entry(ElfW(Sxword) tag) const noexcept {
  const ElfW(Dyn)* found = map_->l_ld;
  while (found->d_tag != tag && found->d_tag != DT_NULL) ++found;
  return found->d_tag == tag ? found->d_un.d_val : 0;
}

/// glibc has made these entries absolute, unless the section is read-only. musl never does.
uintptr_t LoadedLibrary::address_in(ElfW(Sxword) tag) const noexcept {
  const uintptr_t value = entry(tag);
  return value < map_->l_addr ? map_->l_addr + value : value;
}

bool LoadedLibrary::has_name(const ElfW(Sym) & symbol, const char* name) const noexcept {
  const auto* names = static_cast<const char*>(as_pointer(address_in(DT_STRTAB)));
  return symbol.st_name < entry(DT_STRSZ) && std::strcmp(names + symbol.st_name, name) == 0;
}

}  // namespace allocator::core
