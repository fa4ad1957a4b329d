#include "collectives/stacks/symbols.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "common/text.h"

namespace allstep::detail::stacks {
namespace {

/// A template's name may run to pages.
constexpr std::size_t kLongestName = 200;
constexpr std::string_view kStringInFull =
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
constexpr std::uint64_t kLargestTable = std::uint64_t{1} << 30;

/// Empty if the file does not hold them all.
template <typename Record>
std::vector<Record> read_records(std::istream& file, std::uint64_t offset, std::uint64_t bytes) {
  std::vector<Record> records(bytes > kLargestTable ? 0 : bytes / sizeof(Record));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(records.data()),
            static_cast<std::streamsize>(records.size() * sizeof(Record)));
  return file ? records : std::vector<Record>();
}

/// From an ELF file's full symbol table. Empty if the file is stripped.
std::string function_at(const std::string& path, std::uintptr_t offset) {
  std::ifstream file(path, std::ios::binary);
  const auto header = read_records<ElfW(Ehdr)>(file, 0, sizeof(ElfW(Ehdr)));
  if (header.empty()) return {};
  const auto sections =
      read_records<ElfW(Shdr)>(file, header[0].e_shoff, header[0].e_shnum * sizeof(ElfW(Shdr)));
  for (const auto& table : sections) {
    if (table.sh_type != SHT_SYMTAB || table.sh_link >= sections.size()) continue;
    for (const auto& symbol : read_records<ElfW(Sym)>(file, table.sh_offset, table.sh_size)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || offset - symbol.st_value >= symbol.st_size)
        continue;
      std::string name;
      file.seekg(static_cast<std::streamoff>(sections[table.sh_link].sh_offset + symbol.st_name));
      std::getline(file, name, '\0');
      return name;
    }
  }
  return {};
}

std::string readable_name(const std::string& symbol) {
  // The demangler would read a short C name, such as "f", as a type.
  const std::unique_ptr<char, decltype(&std::free)> plain(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr)
                               : nullptr,
      std::free);
  const std::string name = replace_all(plain ? plain.get() : symbol, kStringInFull, "std::string");
  return name.size() > kLongestName ? name.substr(0, kLongestName) + "..." : name;
}

}  // namespace

std::string describe_address(const void* address) {
  Dl_info info{};
  link_map* loaded = nullptr;
  if (dladdr1(address, &info, reinterpret_cast<void**>(&loaded), RTLD_DL_LINKMAP) == 0)
    return concat("? (", address, ')');
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - loaded->l_addr;
  const bool is_program = *loaded->l_name == '\0';
  const std::string symbol =
      info.dli_sname != nullptr
          ? info.dli_sname
          : function_at(is_program ? "/proc/self/exe" : loaded->l_name, offset);
  return concat(symbol.empty() ? "?" : readable_name(symbol), " (",
                std::filesystem::path(info.dli_fname).filename().native(), "+0x", std::hex, offset,
                ')');
}

}  // namespace allstep::detail::stacks
