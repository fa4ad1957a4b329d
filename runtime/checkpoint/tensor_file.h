#pragma once

#include <allstep/value.h>

#include <map>
#include <memory>

#include "common/checksum.h"

namespace allstep::detail {

/// What a safetensors file holds.
struct TensorFile {
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

/// Throws if safetensors has no name for the tensor's type.
void check_storable(const std::string& name, const at::Tensor& tensor);

void write_tensors(OutputFile& output, TensorFile content);
/// The tensors keep the file mapped.
TensorFile read_tensors(const std::filesystem::path& path);
TensorFile read_tensors(const std::filesystem::path& path, const std::shared_ptr<MappedFile>& file);

}  // namespace allstep::detail
