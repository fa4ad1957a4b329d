#include "runtime/bootstrap/plugins.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>

#include "collectives/setup_error.h"
#include "common/host.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

std::optional<std::string> other_device_plugin() {
  return environment_variable("ALLSTEP_DEVICE_PLUGIN");
}

std::filesystem::path plugin_path(const std::string& name) {
  if (const auto other = other_device_plugin(); other && name == "cuda") return *other;
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&plugin_path), &library);
  return std::filesystem::path(library.dli_fname).replace_filename("liballstep_" + name + ".so");
}

template <typename Plugin>
Plugin& load(const std::string& name, const char* symbol, const std::string& needs) {
  if (!has_plugin(name)) {
    throw SetupError(concat("this allstep was built without ", name,
                            " support; build it again with ", needs, " installed"));
  }
  // Open MPI's own components look its symbols up globally.
  void* library = dlopen(plugin_path(name).c_str(), RTLD_LAZY | RTLD_GLOBAL);
  void* entry = library ? dlsym(library, symbol) : nullptr;
  if (entry == nullptr) {
    throw SetupError(
        concat("cannot load ", name, " support, which needs ", needs, ": ", dlerror()));
  }
  return *reinterpret_cast<Plugin* (*)()>(entry)();
}

bool may_use_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const auto backend = environment_variable("ALLSTEP_BACKEND");
  return (access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0) &&
         (visible == nullptr || *visible != '\0') &&
         environment_variable("ALLSTEP_DEVICE") != "cpu" && backend != "shm" && backend != "mpi";
}

// LibTorch decides once whether it has CUDA, at the first call that asks, and torch::manual_seed
// asks. So where a GPU may be used, its CUDA half has to be there before main().
[[gnu::constructor]] void load_cuda_early() {
  if (has_other_device_plugin() || may_use_gpus()) {
    dlopen(plugin_path("cuda").c_str(), RTLD_LAZY | RTLD_GLOBAL);
  }
}

}  // namespace

bool has_plugin(const std::string& name) { return access(plugin_path(name).c_str(), F_OK) == 0; }

MpiPlugin& mpi_plugin() { return load<MpiPlugin>("mpi", "allstep_mpi_plugin", "Open MPI"); }

DevicePlugin& device_plugin() {
  if (has_other_device_plugin() && !has_plugin("cuda")) {
    throw SetupError(
        concat("ALLSTEP_DEVICE_PLUGIN names ", *other_device_plugin(), ", which does not exist"));
  }
  return load<DevicePlugin>("cuda", "allstep_device_plugin", "a CUDA build of LibTorch");
}

bool has_other_device_plugin() { return other_device_plugin().has_value(); }

}  // namespace allstep::detail
