#include "runtime/checkpoint/stored.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/cat.h>
#include <allstep/checkpoints.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/formats/json.h"
#include "runtime/checkpoint/formats/safetensors_header.h"
#include "runtime/checkpoint/keys.h"
#include "runtime/checkpoint/tensor_file.h"
#include "runtime/values/tensor_parts.h"
#include "runtime/values/value_json.h"

namespace allstep {
namespace detail {

namespace {

at::ScalarType type_named(const std::string& name) {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    const auto type = static_cast<at::ScalarType>(number);
    if (name == c10::toString(type) && !c10::isQIntType(type)) return type;
  }
  throw NewerFormat(concat("this release of LibTorch has no type ", name.substr(0, 32)));
}

at::Tensor sparse_from(const at::Tensor& indices, const at::Tensor& values,
                       const std::string& note) {
  const nlohmann::json fields = parse_json(note);
  const std::vector<std::int64_t> shape = counts_of(fields, "shape");
  const bool coalesced = field_of(fields, "coalesced", nlohmann::json::value_t::boolean);
  at::_validate_sparse_coo_tensor_args(indices, values, shape, coalesced);
  return at::_sparse_coo_tensor_unsafe(indices, values, shape, values.options().layout(at::kSparse),
                                       coalesced);
}

/// Undoes what was done to store a tensor that safetensors cannot hold.
at::Tensor as_it_was(const std::string& key, at::Tensor tensor, const TensorFile& file) {
  if (const auto note = file.metadata.find(type_note(key)); note != file.metadata.end()) {
    tensor = from_plain(tensor, type_named(note->second));
  }
  const auto note = file.metadata.find(sparse_note(key));
  if (note == file.metadata.end()) return tensor;
  const auto indices =
      std::ranges::find(file.tensors, indices_key(key), &NamedTensors::value_type::first);
  if (indices == file.tensors.end()) throw Error(concat("the indices of ", key, " are missing"));
  return sparse_from(indices->second, tensor, note->second);
}

}  // namespace

Stored::Stored(std::filesystem::path folder, int reader, int readers)
    : folder_(std::move(folder)),
      reader_(reader),
      readers_(readers),
      manifest_(read_manifest(folder_)) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const std::filesystem::path path = folder_ / rank_file_name(rank);
    const MappedFile file(path);
    if (file.bytes().size() != manifest_.files[rank].bytes) {
      throw Error(concat(path.string(), " has ", file.bytes().size(),
                         " bytes, but was written with ", manifest_.files[rank].bytes));
    }
    if (rank % readers == reader && checksum(file.bytes()) != manifest_.files[rank].crc32) {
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
      try {
        pieces.parts.emplace(0, as_it_was(key, tensor, content));
      } catch (const c10::Error& error) {
        throw Error(concat("cannot read ", key, " in ", file.string(), ": ",
                           error.what_without_backtrace()));
      }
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
  if (!has(name)) {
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

bool Stored::has_value(const std::string& name) const {
  return manifest_.values.at(selected_).contains(name);
}

Value Stored::value(const std::string& name) const {
  return value_in(has_value(name) ? manifest_.values.at(selected_).at(name)
                                  : nlohmann::json::object());
}

Value Stored::value_in(const nlohmann::json& outline) const {
  try {
    return value_from_json(outline, [&](const nlohmann::json& key) {
      const at::Tensor stored = join(key.get<std::string>());
      return stored.is_sparse() ? stored.clone()
                                : from_plain(as_plain(stored).clone(), stored.scalar_type());
    });
  } catch (const nlohmann::json::exception&) {
    throw Error(concat('"', selected_, "\" in the checkpoint ", folder_.string(),
                       " is another kind of object than the one tracked under that name"));
  }
}

Value Stored::value_of_rank(const std::string& name, int rank) const {
  const at::Tensor text = join(own_key(rank, concat(selected_, '/', name))).contiguous();
  const nlohmann::json fields =
      parse_json({static_cast<const char*>(text.const_data_ptr()), text.nbytes()});
  return value_in(fields.value("value", nlohmann::json::object()));
}

std::optional<Value> Stored::own_value(const std::string& name) const {
  return readers_ == ranks() ? std::optional(value_of_rank(name, reader_)) : std::nullopt;
}

std::vector<Value> Stored::values_of_ranks(const std::string& name) const {
  std::vector<Value> values;
  values.reserve(ranks());
  for (int rank = 0; rank < ranks(); ++rank) values.push_back(value_of_rank(name, rank));
  return values;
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
