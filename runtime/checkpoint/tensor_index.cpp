#include "runtime/checkpoint/tensor_index.h"

#include <tuple>

#include "common/text.h"
#include "common/wire.h"
#include "runtime/checkpoint/formats/json.h"
#include "runtime/checkpoint/formats/safetensors_header.h"

namespace allstep::detail {
namespace {

void append_numbers(std::string& listing, const std::vector<std::int64_t>& numbers) {
  wire::append(listing, numbers.size());
  for (const std::int64_t number : numbers) wire::append(listing, number);
}

std::vector<std::int64_t> read_numbers(wire::Reader& listing) {
  std::vector<std::int64_t> numbers(listing.number<std::size_t>());
  for (std::int64_t& number : numbers) number = listing.number<std::int64_t>();
  return numbers;
}

}  // namespace

std::string TensorIndex::listing_of(const TensorFile& content, int file,
                                    const std::filesystem::path& path) {
  std::string listing;
  for (const auto& [key, tensor] : content.tensors) {
    const auto placement = content.metadata.find(key);
    const bool sharded = placement != content.metadata.end();
    try {
      const nlohmann::json fields = sharded ? parse_json(placement->second) : nlohmann::json();
      const std::int64_t begin = sharded ? count_of(fields, "begin") : 0;
      listing += wire::pack(key, begin, file, tensor.numel(), tensor.scalar_type(),
                            tensor.is_sparse(), sharded);
      append_numbers(listing, sharded ? counts_of(fields, "shape") : tensor.sizes().vec());
      append_numbers(listing, sharded ? counts_of(fields, "strides") : std::vector<std::int64_t>());
    } catch (const Error& error) {
      throw Error(concat("cannot read ", key, " in ", path.string(), ": ", error.what()));
    }
  }
  return listing;
}

void TensorIndex::add(std::string_view listing) {
  const auto form_of = [](const Entry& of) {
    return std::tie(of.type, of.sparse, of.sharded, of.shape, of.strides);
  };
  for (wire::Reader in(listing); in.more();) {
    const std::string key = in.text();
    const auto begin = in.number<std::int64_t>();
    const Piece piece{in.number<int>(), in.number<std::int64_t>()};
    const Entry listed{.type = in.number<at::ScalarType>(),
                       .sparse = in.number<bool>(),
                       .sharded = in.number<bool>(),
                       .shape = read_numbers(in),
                       .strides = read_numbers(in)};
    Entry& entry = entries_.try_emplace(key, listed).first->second;
    entry.pieces_agree = entry.pieces_agree && form_of(entry) == form_of(listed);
    entry.pieces.emplace(begin, piece);
  }
}

void TensorIndex::Entry::check_whole() const {
  if (!sharded) {
    if (pieces.size() > 1) throw Error("it is stored twice");
    return;
  }
  std::int64_t end = 0;
  for (const auto& [begin, piece] : pieces) {
    if (begin != end) throw Error("its shards overlap or leave a gap");
    end += piece.count;
  }
  if (!pieces_agree || end != count_elements(shape) || strides.size() != shape.size()) {
    throw Error("its shards do not make up its shape");
  }
}

}  // namespace allstep::detail
