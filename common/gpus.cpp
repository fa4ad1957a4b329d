#include "common/gpus.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "common/file_descriptor.h"
#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail {
namespace {

using ProbeOutcome = GpuProbe::Outcome;

constexpr const char* kDriverLibrary = "libcuda.so.1";
constexpr int kCudaErrorStubLibrary = 34;
constexpr int kCudaErrorNoDevice = 100;

template <typename Function>
Function* driver_function(void* driver, const char* name) {
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

GpuProbe failed_call(void* driver, const char* call, int error) {
  if (error == kCudaErrorStubLibrary) return {ProbeOutcome::NoDriver};
  if (error == kCudaErrorNoDevice) return {ProbeOutcome::NoGpu};
  std::string problem = concat(call, " failed with error ", error);
  auto* explain = driver_function<int(int, const char**)>(driver, "cuGetErrorString");
  const char* text = nullptr;
  if (explain != nullptr && explain(error, &text) == 0 && text != nullptr) {
    problem += concat(" (", text, ')');
  }
  return {ProbeOutcome::DriverFails, {}, problem};
}

std::string device_text(void* driver, const char* call, int index) {
  auto* get_device = driver_function<int(int*, int)>(driver, "cuDeviceGet");
  auto* get_text = driver_function<int(char*, int, int)>(driver, call);
  std::array<char, 256> text{'?'};
  if (int device = 0; get_device && get_text && get_device(&device, index) == 0) {
    get_text(text.data(), text.size() - 1, device);
  }
  return text.data();
}

}  // namespace

GpuProbe probe_gpus() {
  void* driver = dlopen(kDriverLibrary, RTLD_LAZY);
  if (driver == nullptr) {
    // The loader starts with the bare name only if its search found no such file.
    const std::string reason = dlerror();
    if (reason.starts_with(concat(kDriverLibrary, ':'))) return {ProbeOutcome::NoDriver};
    return {ProbeOutcome::DriverFails, {}, concat("cannot load ", kDriverLibrary, ": ", reason)};
  }
  auto* initialize = driver_function<int(unsigned)>(driver, "cuInit");
  auto* get_count = driver_function<int(int*)>(driver, "cuDeviceGetCount");
  if (initialize != nullptr) {
    if (const int error = initialize(0)) return failed_call(driver, "cuInit", error);
  }
  if (initialize == nullptr || get_count == nullptr) {
    return {ProbeOutcome::DriverFails, {}, concat(kDriverLibrary, " is not a CUDA driver")};
  }
  int count = 0;
  if (const int error = get_count(&count)) return failed_call(driver, "cuDeviceGetCount", error);
  GpuProbe probe{count > 0 ? ProbeOutcome::Found : ProbeOutcome::NoGpu};
  for (int index = 0; index < count; ++index) {
    probe.gpus.push_back({lower_case(device_text(driver, "cuDeviceGetPCIBusId", index)),
                          device_text(driver, "cuDeviceGetName", index)});
  }
  return probe;
}

GpuProbe probe_gpus_in_child() {
  Pipe pipe = make_pipe();
  const pid_t child = fork();
  if (child < 0) throw_errno("start a process");
  if (child == 0) {
    const GpuProbe probe = probe_gpus();
    std::string answer = wire::pack(probe.outcome, probe.problem);
    for (const GpuInfo& gpu : probe.gpus) answer += wire::pack(gpu.bus_id, gpu.name);
    write_all(pipe.write.get(), answer);
    _exit(0);
  }
  pipe.write = {};
  const std::string answer = read_all(pipe.read.get(), 1 << 20);
  waitpid(child, nullptr, 0);

  wire::Reader reader(answer);
  GpuProbe probe{.outcome = reader.number<ProbeOutcome>(), .problem = reader.text()};
  while (reader.more()) probe.gpus.push_back({reader.text(), reader.text()});
  if (reader.ok()) return probe;
  return {ProbeOutcome::DriverFails, {}, "the process that asked it crashed"};
}

}  // namespace allstep::detail
