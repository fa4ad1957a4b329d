#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "trainer/data/array.h"

struct zip;
struct zip_source;

namespace allstep::trainer {

/// A zip archive of .npy files, as numpy.savez and numpy.savez_compressed write. Only one thread
/// may use it at a time.
class Npz {
 public:
  /// Reads only the table of contents. `name` is for messages.
  Npz(std::string name, Bytes file);

  /// The arrays' names, in the file's order.
  const std::vector<std::string>& keys() const { return keys_; }
  /// Maps an array that is stored uncompressed. A compressed one goes through unpack_once().
  Array open(const std::string& key, const Path& unpack_folder) const;

 private:
  void require_sound(bool is_sound) const;
  std::string_view stored_bytes(std::uint64_t index, std::uint64_t count) const;
  void inflate(std::uint64_t index, std::uint64_t bytes, const WriteBytes& write) const;

  std::string name_;
  Bytes file_;
  zip_source* source_;  ///< Owned by `archive_`.
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  std::vector<std::string> keys_;
};

}  // namespace allstep::trainer
