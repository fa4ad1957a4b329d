#include "runtime/checkpoint/stored.h"

#include <ATen/ops/cat.h>
#include <allstep/checkpoints.h>

#include "common/text.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/formats/json.h"
#include "runtime/checkpoint/formats/safetensors_header.h"
#include "runtime/checkpoint/tensor_file.h"
#include "runtime/values/value_json.h"

namespace allstep {
namespace detail {

Stored::Stored(std::filesystem::path folder, int first, int stride)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const std::filesystem::path path = folder_ / rank_file_name(rank);
    const MappedFile file(path);
    if (file.bytes().size() != manifest_.files[rank].bytes) {
      throw Error(concat(path.string(), " has ", file.bytes().size(),
                         " bytes, but was written with ", manifest_.files[rank].bytes));
    }
    if (rank % stride == first && checksum(file.bytes()) != manifest_.files[rank].crc32) {
      throw Error(concat("the checksum of ", path.string(), " is wrong"));
    }
    index(path);
  }
  for (const auto& [key, pieces] : tensors_) {
    try {
      check_whole(pieces);
    } catch (const Error& error) {
      throw Error(concat("cannot read ", key, " in ", folder_.string(), ": ", error.what()));
    }
  }
}

void Stored::index(const std::filesystem::path& file) {
  const TensorFile content = read_tensors(file);
  for (const auto& [key, tensor] : content.tensors) {
    Pieces& pieces = tensors_[key];
    const auto placement = content.metadata.find(key);
    if (placement == content.metadata.end()) {
      pieces.parts.emplace(0, tensor);
      continue;
    }
    try {
      const nlohmann::json fields = parse_json(placement->second);
      pieces.sharded = true;
      pieces.shape = counts_of(fields, "shape");
      pieces.strides = counts_of(fields, "strides");
      pieces.parts.emplace(count_of(fields, "begin"), tensor.view(-1));
    } catch (const Error& error) {
      throw Error(concat("cannot read ", key, " in ", file.string(), ": ", error.what()));
    }
  }
}

void Stored::check_whole(const Pieces& pieces) {
  if (!pieces.sharded) {
    if (pieces.parts.size() > 1) throw Error("it is stored twice");
    return;
  }
  std::int64_t end = 0;
  for (const auto& [begin, part] : pieces.parts) {
    if (begin != end) throw Error("its shards overlap or leave a gap");
    end += part.numel();
  }
  if (end != count_elements(pieces.shape) || pieces.strides.size() != pieces.shape.size()) {
    throw Error("its shards do not make up its shape");
  }
}

void Stored::select(const std::string& name) {
  if (!manifest_.values.contains(name)) {
    throw Error(concat("the checkpoint ", folder_.string(), " has nothing named \"", name, '"'));
  }
  selected_ = name;
}

at::Tensor Stored::join(const std::string& key) const {
  const auto found = tensors_.find(key);
  if (found == tensors_.end()) {
    throw Error(concat("the checkpoint ", folder_.string(), " has no tensor ", key));
  }
  const Pieces& pieces = found->second;
  if (!pieces.sharded) return pieces.parts.begin()->second;
  std::vector<at::Tensor> parts;
  for (const auto& [begin, part] : pieces.parts) parts.push_back(part);
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).as_strided(pieces.shape, pieces.strides);
}

Value Stored::value(const std::string& name) const {
  try {
    return value_from_json(manifest_.values.at(selected_).at(name), [&](const nlohmann::json& key) {
      return join(key.get<std::string>()).clone();
    });
  } catch (const nlohmann::json::exception&) {
    throw Error(concat('"', selected_, "\" in the checkpoint ", folder_.string(),
                       " is another kind of object than the one tracked under that name"));
  }
}

at::Tensor Stored::tensor(const std::string& name) const { return join(selected_ + "/" + name); }

std::vector<std::string> Stored::tensor_names() const {
  const std::string prefix = selected_ + "/";
  std::vector<std::string> names;
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first.substr(prefix.size()));
  }
  return names;
}

}  // namespace detail

NamedTensors read_checkpoint(const std::filesystem::path& folder, const std::string& name) {
  detail::Stored stored(folder, 0, 1);
  stored.select(name);
  NamedTensors tensors;
  for (const std::string& key : stored.tensor_names())
    tensors.emplace_back(key, stored.tensor(key));
  return tensors;
}

}  // namespace allstep
