#include "runtime/checkpoint/checkpoint_reader.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <allstep/checkpoints.h>
#include <allstep/gather.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <exception>

#include "common/text.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/base/value_json.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/formats/json.h"
#include "runtime/checkpoint/keys.h"
#include "runtime/checkpoint/tensor_file.h"

namespace allstep {
namespace detail {

namespace {

/// How much of a checkpoint's files a reader keeps in memory, beside the tensor that it is at.
constexpr std::size_t kMostResident = std::size_t{16} << 20;

std::uint32_t checksum_in_passing(const MappedFile& file) {
  std::uint32_t sum = 0;
  for (std::size_t at = 0; at < file.bytes().size(); at += kMostResident) {
    sum = checksum(file.bytes().substr(at, kMostResident), sum);
    file.drop_pages();
  }
  return sum;
}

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

CheckpointReader::CheckpointReader(std::filesystem::path folder, int reader, int readers)
    : folder_(std::move(folder)),
      reader_(reader),
      readers_(readers),
      manifest_(read_manifest(folder_)) {
  for (int rank = reader; rank < ranks(); rank += readers) {
    const TensorFile content = open(rank, /*verify=*/true);
    own_listing_ += TensorIndex::listing_of(content, rank, folder_ / rank_file_name(rank));
    files_[rank] = {content.tensors.begin(), content.tensors.end()};
  }
  if (readers > 1) return;
  if (const std::string damage = build_index({own_listing_}); !damage.empty()) throw Error(damage);
}

TensorFile CheckpointReader::open(int rank, bool verify) const {
  const std::filesystem::path path = folder_ / rank_file_name(rank);
  const auto mapped = std::make_shared<MappedFile>(path);
  if (mapped->bytes().size() != manifest_.files[rank].bytes) {
    throw Error(concat(path.string(), " has ", mapped->bytes().size(),
                       " bytes, but was written with ", manifest_.files[rank].bytes));
  }
  if (verify && checksum_in_passing(*mapped) != manifest_.files[rank].crc32) {
    throw Error(concat("the checksum of ", path.string(), " is wrong"));
  }
  TensorFile content = read_tensors(path, mapped);
  mappings_.push_back(mapped);
  for (auto& [key, tensor] : content.tensors) {
    try {
      tensor = as_it_was(key, tensor, content);
    } catch (const c10::Error& error) {
      throw Error(
          concat("cannot read ", key, " in ", path.string(), ": ", error.what_without_backtrace()));
    }
  }
  return content;
}

void CheckpointReader::make_room(const TensorIndex::Entry& whole) const {
  if (bytes_resident_ > kMostResident) {
    for (const auto& mapping : mappings_) mapping->drop_pages();
    bytes_resident_ = 0;
  }
  for (const auto& [begin, piece] : whole.pieces) {
    bytes_resident_ += piece.count * c10::elementSize(whole.type);
  }
}

const CheckpointReader::Tensors& CheckpointReader::file(int rank) const {
  if (!files_.contains(rank)) {
    const TensorFile content = open(rank, /*verify=*/false);
    files_[rank] = {content.tensors.begin(), content.tensors.end()};
  }
  return files_.at(rank);
}

std::string CheckpointReader::meet(const Group& readers, const Call& call) {
  if (readers_ == 1) return "";
  group_ = readers;
  std::vector<std::string> listings;
  for (const Value& listing : gather_each(readers, own_listing_, call)) {
    listings.push_back(listing.as<std::string>());
  }
  return build_index(listings);
}

std::string CheckpointReader::build_index(const std::vector<std::string>& listings) {
  for (const std::string& listing : listings) index_.add(listing);
  for (const auto& [key, entry] : index_.entries()) {
    try {
      entry.check_whole();
    } catch (const Error& error) {
      return concat("cannot read ", key, " in ", folder_.string(), ": ", error.what());
    }
  }
  return "";
}

void CheckpointReader::select(const std::string& name) {
  if (!has_object(name)) {
    throw Error(concat("the checkpoint ", folder_.string(), " has nothing named \"", name, '"'));
  }
  selected_ = name;
}

const TensorIndex::Entry& CheckpointReader::entry(const std::string& key) const {
  const auto found = index_.entries().find(key);
  if (found == index_.entries().end()) {
    throw Error(concat("the checkpoint ", folder_.string(), " has no tensor ", key));
  }
  return found->second;
}

at::Tensor CheckpointReader::join(const std::string& key) const {
  const TensorIndex::Entry& whole = entry(key);
  make_room(whole);
  std::vector<at::Tensor> parts;
  for (const auto& [begin, piece] : whole.pieces) parts.push_back(file(piece.file).at(key));
  if (!whole.sharded) return parts[0];
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).as_strided(whole.shape, whole.strides);
}

at::Tensor CheckpointReader::outline(const std::string& name) const {
  const TensorIndex::Entry& whole = entry(selected_ + "/" + name);
  return whole.sparse ? tensor(name)
                      : at::empty(whole.shape, at::dtype(whole.type).device(at::kMeta));
}

at::Tensor CheckpointReader::slice(const std::string& name, at::IntArrayRef strides,
                                   std::int64_t begin, std::int64_t count) const {
  const std::string key = selected_ + "/" + name;
  const TensorIndex::Entry& whole = entry(key);
  if (count == 0) return at::empty({0}, whole.type);
  if (!whole.sharded || strides != whole.strides) {
    return StateSource::slice(name, strides, begin, count);
  }
  make_room(whole);
  std::vector<at::Tensor> parts;
  for (const auto& [first, piece] : whole.pieces) {
    if (first >= begin + count || first + piece.count <= begin) continue;
    parts.push_back(file(piece.file)
                        .at(key)
                        .view(-1)
                        .slice(0, std::max<std::int64_t>(begin - first, 0), begin + count - first));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

at::Tensor CheckpointReader::from_its_readers(const std::string& key) const {
  const TensorIndex::Entry& whole = entry(key);
  if (whole.sparse) return join(key);
  make_room(whole);
  const bool has_all =
      whole.pieces.size() == 1 && whole.pieces.begin()->second.file % readers_ == reader_;
  at::Tensor flat = has_all ? file(whole.pieces.begin()->second.file).at(key).view(-1)
                            : at::empty({c10::multiply_integers(whole.shape)}, whole.type);
  for (const auto& [begin, piece] : whole.pieces) {
    const int root = piece.file % readers_;
    const at::Tensor part = flat.narrow(0, begin, piece.count);
    if (root == reader_ && !has_all) part.copy_(file(piece.file).at(key).view(-1));
    group_->broadcast(part, root, Call().as("resume " + key));
  }
  return whole.sharded ? flat.as_strided(whole.shape, whole.strides) : flat.view(whole.shape);
}

void CheckpointReader::visit_tensors(const Visit& visit) const {
  if (!group_) return StateSource::visit_tensors(visit);
  // A rank that fails goes on sending, so that all reach the point at which they hear of it.
  std::exception_ptr failure;
  for (const std::string& name : tensor_names()) {
    const at::Tensor whole = from_its_readers(selected_ + "/" + name);
    try {
      if (!failure) visit(name, whole);
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

bool CheckpointReader::has(const std::string& name) const {
  return manifest_.values.at(selected_).contains(name);
}

Value CheckpointReader::get(const std::string& name) const {
  return value_in(has(name) ? manifest_.values.at(selected_).at(name) : nlohmann::json::object());
}

Value CheckpointReader::value_in(const nlohmann::json& outline) const {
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

Value CheckpointReader::value_of_rank(const std::string& name, int rank) const {
  const at::Tensor text = join(own_key(rank, concat(selected_, '/', name))).contiguous();
  const nlohmann::json fields =
      parse_json({static_cast<const char*>(text.const_data_ptr()), text.nbytes()});
  return value_in(fields.value("value", nlohmann::json::object()));
}

std::optional<Value> CheckpointReader::own(const std::string& name) const {
  return readers_ == ranks() ? std::optional(value_of_rank(name, reader_)) : std::nullopt;
}

std::vector<Value> CheckpointReader::of_all_ranks(const std::string& name) const {
  std::vector<Value> values;
  values.reserve(ranks());
  for (int rank = 0; rank < ranks(); ++rank) values.push_back(value_of_rank(name, rank));
  return values;
}

at::Tensor CheckpointReader::tensor(const std::string& name) const {
  return join(selected_ + "/" + name);
}

std::vector<std::string> CheckpointReader::tensor_names() const {
  const std::string prefix = selected_ + "/";
  std::vector<std::string> names;
  const auto& entries = index_.entries();
  for (auto entry = entries.lower_bound(prefix);
       entry != entries.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first.substr(prefix.size()));
  }
  return names;
}

}  // namespace detail

NamedTensors read_checkpoint(const std::filesystem::path& folder, const std::string& name) {
  detail::CheckpointReader stored(folder, 0, 1);
  stored.select(name);
  NamedTensors tensors;
  const std::string outline = detail::concat(detail::kOutlineField, '/');
  for (const std::string& key : stored.tensor_names()) {
    if (!key.starts_with(outline)) tensors.emplace_back(key, stored.tensor(key));
  }
  return tensors;
}

}  // namespace allstep
