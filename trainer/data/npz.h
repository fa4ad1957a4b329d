#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/array.h"

namespace allstep::trainer {

/// A zip archive of .npy files, as numpy.savez and numpy.savez_compressed write.
class Npz {
 public:
  /// Reads only the table of contents. `name` is for messages.
  Npz(std::string name, Bytes file);

  /// The arrays' names, in the file's order.
  std::vector<std::string> keys() const;
  /// An array that is stored as it is, is mapped. A compressed one goes through unpack_once().
  Array open(const std::string& key, const Path& unpack_folder) const;

 private:
  struct Member {
    std::string key;
    std::uint64_t flags, method, checksum, packed_bytes, bytes, offset;
  };

  [[noreturn]] void damaged() const;
  std::string_view span(std::uint64_t at, std::uint64_t bytes) const;
  std::uint64_t number(std::uint64_t at, int bytes) const;
  /// Returns where the next one begins.
  std::uint64_t add_member(std::uint64_t at);
  void decompress(const Member& member, std::string_view packed, const WriteBytes& write) const;

  std::string name_;
  Bytes file_;
  std::vector<Member> members_;
};

}  // namespace allstep::trainer
