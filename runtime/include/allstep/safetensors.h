#pragma once

#include <allstep/value.h>

#include <filesystem>

namespace torch::nn {
class Module;
}

namespace allstep {

/// A module's parameters and buffers under PyTorch's names. They share the module's memory.
NamedTensors state_dict(const torch::nn::Module& module);

/// Replaces the file in one step, so that it is whole or as before after a crash. Tied tensors are
/// stored under each of their names.
void save_safetensors(const std::filesystem::path& file, const NamedTensors& tensors);

/// The tensors are on the CPU, and are read from the file as they are used.
NamedTensors load_safetensors(const std::filesystem::path& file);

}  // namespace allstep
