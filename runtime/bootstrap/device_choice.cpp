#include "runtime/bootstrap/device_choice.h"

#include <allstep/error.h>
#include <glob.h>

#include <cctype>
#include <cstdlib>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/bootstrap/plugins.h"

namespace allstep::detail {
namespace {

constexpr const char* kAskForCpu =
    "to run on CPUs, ask for the device cpu, or set ALLSTEP_DEVICE=cpu";

bool has_device_files() {
  glob_t found{};
  const bool any = ::glob("/dev/nvidia[0-9]*", GLOB_NOSORT, nullptr, &found) == 0;
  ::globfree(&found);
  return any;
}

/// Anything else, such as "", "-1" or Slurm's "NoDevFiles", is a way to hide them all.
bool names_a_gpu(const std::string& visible_devices) {
  return std::isdigit(static_cast<unsigned char>(visible_devices[0])) != 0 ||
         visible_devices.starts_with("GPU-") || visible_devices.starts_with("MIG-");
}

}  // namespace

std::string choose_device(const DeviceEvidence& evidence) {
  using Outcome = GpuProbe::Outcome;
  const Outcome outcome = evidence.probe.outcome;
  const bool broken = outcome == Outcome::DriverFails ||
                      (outcome == Outcome::NoDriver && evidence.has_device_files);
  if (outcome != Outcome::Found && !broken) {
    if (outcome == Outcome::NoGpu && names_a_gpu(evidence.visible_devices)) {
      warn(concat("CUDA_VISIBLE_DEVICES=", evidence.visible_devices,
                  " names no GPU of this host; using the CPU"));
    }
    return "cpu";
  }
  if (!evidence.built_with_cuda) {
    warn(concat(broken ? "there may be a GPU" : "there is a GPU",
                ", but this allstep was built without cuda support; using the CPU"));
    return "cpu";
  }
  if (!broken) return "cuda";
  throw Error(concat("the NVIDIA driver does not work: ",
                     outcome == Outcome::NoDriver ? "there is a GPU in /dev, but no libcuda.so.1"
                                                  : evidence.probe.problem,
                     "; see what nvidia-smi says, or, ", kAskForCpu));
}

std::string choose_device() {
  if (has_other_device_plugin()) return "cuda";
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && !names_a_gpu(std::string(trim(visible)))) return "cpu";
  return choose_device(
      {probe_gpus(), has_device_files(), has_plugin("cuda"), visible != nullptr ? visible : ""});
}

}  // namespace allstep::detail
