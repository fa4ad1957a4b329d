#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "trainer/data/array_files.h"
#include "trainer/data/formats.h"
#include "trainer/data/npz.h"

namespace allstep::trainer {

/// The arrays in .npy and .npz files, told apart by the words that people use in the names of files
/// and keys: mnist.npz["x_train"], k49-test-imgs.npz, train.npz["labels"], X_val.npy.
class ArrayCatalogue {
 public:
  enum class Role { None, Inputs, Targets };

  /// Passes over files with other extensions.
  ArrayCatalogue(const std::vector<Path>& files, Path unpack_folder);

  bool empty() const { return entries_.empty(); }
  std::size_t size() const { return entries_.size(); }
  /// The arrays' names, for messages.
  std::string contents() const;

  /// With no `part`, the arrays whose names tell of none. Nothing if there are no such arrays.
  std::optional<Arrays> open(const PartNames* part, bool labelled) const;
  Array open_first() const { return open_entry(entries_.front()); }

 private:
  struct Listed {
    Path file;
    std::shared_ptr<const Npz> archive;
    std::string key;
    const PartNames* part = nullptr;
    Role role = Role::None;

    std::string name() const;
  };

  void add_archive(const Listed& whole);
  const Listed* find(const PartNames* part, Role role) const;
  Array open_entry(const Listed& entry) const;

  Path unpack_folder_;
  std::vector<Listed> entries_;
};

/// The files in a folder, without those in its subfolders.
std::vector<Path> files_in(const Path& folder);

/// A file of inputs, and the one beside it whose name differs only in the word for targets.
std::vector<Path> with_its_targets(const Path& inputs);

}  // namespace allstep::trainer
