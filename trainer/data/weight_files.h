#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "trainer/report/text.h"

namespace allstep::trainer {

/// The safetensors files that a path stands for: itself, the shards of an index, or what a folder
/// from the Hugging Face hub holds.
class WeightFiles {
 public:
  /// Throws an InputError that says what is missing, or what the path holds instead.
  explicit WeightFiles(const Path& path);

  std::vector<Path> files() const;
  /// Throws unless these are the tensors that the index puts into the file, if there is an index.
  void check_names(const Path& file, const std::set<std::string>& names) const;
  /// Differs between weights, but not between copies of them.
  std::uint64_t fingerprint() const;

 private:
  void read_index();

  /// The index, or the only file.
  Path file_;
  std::map<Path, std::set<std::string>> shards_;
};

}  // namespace allstep::trainer
