#pragma once

#include <string>

// Keys in a checkpoint's tensor files other than those of tracked objects, which never start with a
// dot.
namespace allstep::detail {

/// One rank's own value, as the bytes of its JSON.
inline std::string own_key(int rank, const std::string& key) {
  return ".rank-" + std::to_string(rank) + "/" + key;
}

/// A sparse tensor is stored as its values, with its indices beside them and a note of its shape in
/// the file's metadata.
inline std::string indices_key(const std::string& key) { return ".indices/" + key; }
inline std::string sparse_note(const std::string& key) { return ".sparse/" + key; }

/// The note that names a tensor's true type, where safetensors has no name for it.
inline std::string type_note(const std::string& key) { return ".type/" + key; }

/// The field that holds a state with shards, but for those. Its own tensors are not the user's.
inline constexpr const char* kOutlineField = ".outline";

}  // namespace allstep::detail
