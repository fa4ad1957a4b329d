#pragma once

#include <allstep/detail/stateful.h>

#include <filesystem>
#include <map>

#include "runtime/checkpoint/formats/manifest.h"

namespace allstep::detail {

/// A checkpoint on disk. Its files are mapped, and a tensor is read when it is used.
class Stored : public StateReader {
 public:
  /// Throws if it is damaged. The ranks that read it share the work of checking its checksums.
  Stored(std::filesystem::path folder, int reader, int readers);

  int ranks() const { return static_cast<int>(manifest_.files.size()); }
  bool has(const std::string& name) const { return manifest_.values.contains(name); }
  /// Chooses the tracked object that the reader's functions speak of.
  void select(const std::string& name);

  std::int64_t step() const override { return manifest_.step; }
  bool has_value(const std::string& name) const override;
  Value value(const std::string& name) const override;
  at::Tensor tensor(const std::string& name) const override;
  std::vector<std::string> tensor_names() const override;
  std::optional<Value> own_value(const std::string& name) const override;
  std::vector<Value> values_of_ranks(const std::string& name) const override;

 private:
  /// One whole tensor, or the shards of one by their first element.
  struct Pieces {
    bool sharded = false;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::multimap<std::int64_t, at::Tensor> parts;
  };

  void index(const std::filesystem::path& file);
  static void check_whole(const Pieces& pieces);
  at::Tensor join(const std::string& key) const;
  Value value_in(const nlohmann::json& outline) const;
  Value value_of_rank(const std::string& name, int rank) const;

  std::filesystem::path folder_;
  int reader_;
  int readers_;
  Manifest manifest_;
  std::map<std::string, Pieces> tensors_;
  std::string selected_;
};

}  // namespace allstep::detail
