#include "runtime/checkpoint/tensor_file.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <allstep/safetensors.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "common/text.h"
#include "runtime/checkpoint/formats/safetensors_header.h"

namespace allstep {
namespace detail {
namespace {

struct Type {
  std::string_view name;
  at::ScalarType scalar;
};

constexpr std::array<Type, 19> kTypes{{{"BOOL", at::kBool},
                                       {"U8", at::kByte},
                                       {"I8", at::kChar},
                                       {"F8_E4M3", at::kFloat8_e4m3fn},
                                       {"F8_E5M2", at::kFloat8_e5m2},
                                       {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                       {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                       {"F8_E8M0", at::kFloat8_e8m0fnu},
                                       {"I16", at::kShort},
                                       {"U16", at::kUInt16},
                                       {"F16", at::kHalf},
                                       {"BF16", at::kBFloat16},
                                       {"I32", at::kInt},
                                       {"U32", at::kUInt32},
                                       {"F32", at::kFloat},
                                       {"I64", at::kLong},
                                       {"U64", at::kUInt64},
                                       {"F64", at::kDouble},
                                       {"C64", at::kComplexFloat}}};

const Type* type_of(const at::Tensor& tensor) {
  return std::ranges::find(kTypes, tensor.scalar_type(), &Type::scalar);
}

at::Tensor tensor_in(const std::shared_ptr<MappedFile>& file,
                     const SafetensorsHeader::Entry& entry) {
  const at::ScalarType type = std::ranges::find(kTypes, entry.dtype, &Type::name)->scalar;
  char* data = file->data() + entry.begin;
  if (entry.begin % c10::elementSize(type) == 0) {
    return at::from_blob(data, entry.shape, [file](void* /*data*/) {}, type);
  }
  at::Tensor aligned = at::empty(entry.shape, type);
  if (entry.bytes > 0) std::memcpy(aligned.data_ptr(), data, entry.bytes);
  return aligned;
}

}  // namespace

void check_storable(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw Error(concat("cannot save ", name, ": it is no dense tensor"));
  }
  if (type_of(tensor) == kTypes.end()) {
    throw Error(concat("cannot save ", name, ": safetensors has no type ", tensor.scalar_type()));
  }
}

void write_tensors(OutputFile& output, TensorFile content) {
  for (const auto& [name, tensor] : content.tensors) check_storable(name, tensor);
  // With the widest types first, every tensor is aligned.
  std::ranges::stable_sort(content.tensors, std::greater(),
                           [](const auto& named) { return named.second.element_size(); });
  SafetensorsHeader header{.metadata = std::move(content.metadata)};
  header.metadata["format"] = "pt";
  for (const auto& [name, tensor] : content.tensors) {
    header.entries.push_back(
        {name, std::string(type_of(tensor)->name), tensor.sizes().vec(), 0, tensor.nbytes()});
  }
  output.write(render_safetensors(header));
  for (const auto& [name, tensor] : content.tensors) {
    const at::Tensor dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    output.write({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
  }
}

TensorFile read_tensors(const std::filesystem::path& path) {
  return read_tensors(path, std::make_shared<MappedFile>(path));
}

TensorFile read_tensors(const std::filesystem::path& path,
                        const std::shared_ptr<MappedFile>& file) {
  try {
    SafetensorsHeader header = parse_safetensors(file->bytes());
    TensorFile content{.metadata = std::move(header.metadata)};
    content.tensors.reserve(header.entries.size());
    for (auto& entry : header.entries) {
      at::Tensor tensor = tensor_in(file, entry);
      content.tensors.emplace_back(std::move(entry.name), std::move(tensor));
    }
    return content;
  } catch (const Error& error) {
    throw Error(concat("cannot read ", path.string(), ": ", error.what()));
  } catch (const std::bad_alloc&) {
    throw Unavailable(concat("cannot read ", path.string(), ": there is not enough memory"));
  }
}

}  // namespace detail

void save_safetensors(const std::filesystem::path& file, const NamedTensors& tensors) {
  detail::replace_file(file, [&](auto& output) { detail::write_tensors(output, {tensors}); });
}

NamedTensors load_safetensors(const std::filesystem::path& file) {
  return detail::read_tensors(file).tensors;
}

}  // namespace allstep
