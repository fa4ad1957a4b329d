#pragma once

#include <utility>

#include "common/checksum.h"
#include "common/wire.h"
#include "tests/trainer/fixtures.h"

namespace allstep::trainer {

/// A .npz file of these .npy files. With `zip64`, it is laid out like one of more than 4 GiB.
inline std::string npz(const std::vector<std::pair<std::string, std::string>>& arrays,
                       bool deflated = false, bool zip64 = false) {
  using detail::wire::pack;
  using Short = std::uint16_t;
  using Word = std::uint32_t;
  const auto narrow = [&](std::size_t value) {
    return zip64 ? ~Word{0} : static_cast<Word>(value);
  };
  std::string file;
  std::string contents;
  for (const auto& [key, content] : arrays) {
    const std::string gzip = gzipped(content);
    const std::string packed = deflated ? gzip.substr(10, gzip.size() - 18) : content;
    const std::string name = key + ".npy";
    const std::string extra =
        zip64 ? pack(Short{1}, Short{24}, content.size(), packed.size(), file.size()) : "";
    const std::string fields =
        pack(Short{45}, Short{0}, static_cast<Short>(deflated ? 8 : 0), Word{0},
             detail::checksum(content), narrow(packed.size()), narrow(content.size()),
             static_cast<Short>(name.size()), static_cast<Short>(extra.size()));
    contents += concat("PK\1\2", pack(Short{45}), fields, std::string(10, '\0'),
                       pack(narrow(file.size())), name, extra);
    file += concat("PK\3\4", fields, name, extra, packed);
  }
  const std::size_t start = file.size();
  file += contents;
  if (zip64) {
    file += concat("PK\6\6", pack(std::uint64_t{44}), std::string(12, '\0'),
                   pack(arrays.size(), arrays.size(), contents.size(), start), "PK\6\7",
                   pack(Word{0}, file.size(), Word{1}));
  }
  const auto count = static_cast<Short>(arrays.size());
  return concat(file, "PK\5\6",
                pack(Word{0}, count, count, narrow(contents.size()), narrow(start), Short{0}));
}

}  // namespace allstep::trainer
