#pragma once

#include <allstep/detail/stateful.h>

#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "runtime/checkpoint/formats/manifest.h"
#include "runtime/checkpoint/tensor_index.h"

namespace allstep::detail {

/// A checkpoint on disk. Each file is checked by one of the ranks that read it, which tells the
/// others what it holds. They open it only for what visit_tensors() does not bring them.
class CheckpointReader : public StateSource {
 public:
  /// Throws if this reader's files are damaged.
  CheckpointReader(std::filesystem::path folder, int reader, int readers);
  /// Collective, before anything is read; a lone reader needs none. Returns what is wrong with the
  /// files as a whole, or "".
  std::string meet(const Group& readers, const Call& call);

  int ranks() const { return static_cast<int>(manifest_.files.size()); }
  bool has_object(const std::string& name) const { return manifest_.values.contains(name); }
  /// Chooses the tracked object that the reader's functions speak of.
  void select(const std::string& name);

  std::int64_t step() const override { return manifest_.step; }
  bool has(const std::string& name) const override;
  Value get(const std::string& name) const override;
  at::Tensor tensor(const std::string& name) const override;
  std::vector<std::string> tensor_names() const override;
  at::Tensor outline(const std::string& name) const override;
  at::Tensor slice(const std::string& name, at::IntArrayRef strides, std::int64_t begin,
                   std::int64_t count) const override;
  void visit_tensors(const Visit& visit) const override;
  std::optional<Value> own(const std::string& name) const override;
  std::vector<Value> of_all_ranks(const std::string& name) const override;

 private:
  using Tensors = std::map<std::string, at::Tensor>;

  /// Opens a file if it is not yet open.
  const Tensors& file(int rank) const;
  TensorFile open(int rank, bool verify) const;
  std::string build_index(const std::vector<std::string>& listings);
  const TensorIndex::Entry& entry(const std::string& key) const;
  at::Tensor from_its_readers(const std::string& key) const;
  at::Tensor join(const std::string& key) const;
  /// Comes before a read, and keeps the files from staying in memory beside the state.
  void make_room(const TensorIndex::Entry& whole) const;
  Value value_in(const nlohmann::json& outline) const;
  Value value_of_rank(const std::string& name, int rank) const;

  std::filesystem::path folder_;
  int reader_;
  int readers_;
  Manifest manifest_;
  mutable std::map<int, Tensors> files_;
  mutable std::vector<std::shared_ptr<MappedFile>> mappings_;
  mutable std::size_t bytes_resident_ = 0;
  std::string own_listing_;
  TensorIndex index_;
  std::optional<Group> group_;
  std::string selected_;
};

}  // namespace allstep::detail
