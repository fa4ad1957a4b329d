#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/tensor_file.h"

namespace allstep::detail {

/// What a checkpoint's files hold, and where, without the data.
class TensorIndex {
 public:
  struct Piece {
    int file = 0;
    std::int64_t count = 0;
  };

  /// One whole tensor, or the shards of one.
  struct Entry {
    /// Throws unless the pieces make up one tensor.
    void check_whole() const;

    at::ScalarType type = at::kByte;
    bool sparse = false;
    bool sharded = false;
    bool pieces_agree = true;  ///< On all of this.
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;          ///< If sharded.
    std::multimap<std::int64_t, Piece> pieces;  ///< By their first element.
  };

  /// Bytes for add(), which may be joined end to end. `path` is for errors.
  static std::string listing_of(const TensorFile& content, int file,
                                const std::filesystem::path& path);
  void add(std::string_view listing);

  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  std::map<std::string, Entry> entries_;
};

}  // namespace allstep::detail
