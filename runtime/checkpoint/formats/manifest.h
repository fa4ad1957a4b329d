#pragma once

#include <allstep/error.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace allstep::detail {

inline constexpr std::int64_t kCheckpointVersion = 1;
inline constexpr const char* kManifestName = "manifest.json";

/// A sound checkpoint that this release cannot read, which must not be passed over as damaged.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

/// A checkpoint's table of contents.
struct Manifest {
  struct File {
    std::uint64_t bytes = 0;
    std::uint32_t crc32 = 0;
  };

  std::int64_t step = 0;
  std::optional<double> score;
  std::vector<File> files;  ///< One per rank.
  nlohmann::json values = nlohmann::json::object();
};

/// "rank-0.safetensors"
std::string rank_file_name(std::size_t rank);

std::string render_manifest(const Manifest& manifest);
Manifest parse_manifest(std::string_view text);

}  // namespace allstep::detail
