#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "trainer/data/bytes.h"

// What has to be decompressed or tokenized before it can be mapped.
namespace allstep::trainer {

/// What is smaller than this, each rank unpacks into its own memory.
inline constexpr std::int64_t kSharedBytes = 1 << 20;
inline constexpr std::int64_t kMaxUnpackedBytes = std::int64_t{16} << 30;
/// No deflate stream is denser than this.
inline constexpr std::int64_t kBestCompression = 1032;

using WriteBytes = std::function<void(std::string_view)>;

/// What `make` writes. It is kept in `folder` under `identity`, so that one process makes it and
/// all map it; with no folder, in memory. `name` is for messages.
Bytes unpack_once(const Path& folder, std::uint64_t identity, const std::string& name,
                  const std::function<void(const WriteBytes&)>& make);

/// Deletes what unpack_once() kept, and converted tables.
void remove_unpacked(const Path& folder);

}  // namespace allstep::trainer
