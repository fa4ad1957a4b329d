#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace allstep::detail {

struct SafetensorsHeader {
  struct Entry {
    std::string name;
    std::string dtype;  ///< "F32" and so on.
    std::vector<std::int64_t> shape;
    std::uint64_t begin = 0;  ///< Bytes from the start of the file. Not used for writing.
    std::uint64_t bytes = 0;
  };

  std::vector<Entry> entries;  ///< In the order of their data.
  std::map<std::string, std::string> metadata;
};

/// The product of the sizes, if no product of some of them exceeds 2^60. Throws otherwise.
std::int64_t count_elements(const std::vector<std::int64_t>& shape);

/// Checks the header against the whole file, so that every entry lies within it.
SafetensorsHeader parse_safetensors(std::string_view file);

/// The bytes of a file that come before its tensors' data.
std::string render_safetensors(const SafetensorsHeader& header);

}  // namespace allstep::detail
