// allstep-bench: the worker of `allstep bench` and `allstep doctor`.

#include <ATen/ops/empty.h>
#include <allstep/group.h>
#include <torch/version.h>

#include <cstdlib>
#include <cxxopts.hpp>

#include "benchmarks/collectives/harness.h"
#include "common/gpus.h"
#include "common/host.h"
#include "common/text.h"
#include "runtime/bootstrap/plugins.h"
#include "runtime/bootstrap/request.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/tensor_buffer.h"

namespace allstep::bench {
namespace {

using detail::concat;

class GroupSubject : public Subject {
 public:
  explicit GroupSubject(Group group) : group_(std::move(group)) {}

  void barrier() override { group_.barrier(); }
  void take_slowest(std::vector<double>& seconds) override {
    seconds = group_.state().reduce(std::move(seconds), ReduceOp::Max, {});
  }

 protected:
  const Group& group() const { return group_; }
  detail::Communicator& tensors() const { return group_.state().tensors(); }

 private:
  Group group_;
};

class HostMemory final : public GroupSubject {
 public:
  HostMemory(const Group& group, std::size_t bytes, bool bucket)
      : GroupSubject(group),
        memory_(bucket ? tensors().allocate(bytes, {})
                       : tensors().Communicator::allocate(bytes, {})),
        values_(reinterpret_cast<float*>(memory_.data), bytes / sizeof(float)) {}

  void fill(int round) override { bench::fill(values_, group().rank(), round); }
  void check(int round) override { bench::check(values_, group().size(), round); }
  void all_reduce() override {
    tensors()
        .all_reduce({values_.data(), values_.size(), detail::DataType::Float32, memory_.owner},
                    ReduceOp::Sum)
        ->wait();
  }

 private:
  detail::Allocation memory_;
  std::span<float> values_;
};

class DeviceMemory final : public GroupSubject {
 public:
  DeviceMemory(const Group& group, std::size_t bytes)
      : GroupSubject(group),
        host_(at::empty(static_cast<std::int64_t>(bytes / sizeof(float)), at::kFloat)),
        device_(host_.to(group.device())) {}

  void fill(int round) override {
    bench::fill(values(), group().rank(), round);
    device_.copy_(host_);
  }
  void check(int round) override {
    host_.copy_(device_);
    bench::check(values(), group().size(), round);
  }
  void all_reduce() override {
    const detail::Stream stream = group().state().stream_sync().current_stream();
    tensors().all_reduce(detail::buffer_of(device_, {stream}), ReduceOp::Sum)->wait();
  }

 private:
  std::span<float> values() const { return {host_.data_ptr<float>(), std::size_t(host_.numel())}; }

  at::Tensor host_;
  at::Tensor device_;
};

void describe() {
  const auto print = [](const std::string& key, const std::string& value) {
    std::cout << key << ": " << value << '\n';
  };
  const auto about_plugin = [&](const std::string& name, const std::string& key, const auto& tell) {
    try {
      detail::has_plugin(name) ? tell() : print(key, "not built in");
    } catch (const Error& error) {
      print(key, error.what());
    }
  };
  print("LibTorch", TORCH_VERSION);
  print("backends", concat("shm", detail::has_plugin("mpi") ? ", mpi" : "",
                           detail::has_plugin("cuda") ? ", nccl" : ""));
  about_plugin("mpi", "MPI", [&] { print("MPI", detail::mpi_plugin().version()); });
  about_plugin("cuda", "NCCL", [&] {
    for (const auto& [key, value] : detail::device_plugin().describe()) print(key, value);
  });
  print("GPUs", concat(detail::probe_gpus().gpus.size()));
}

cxxopts::Options make_options() {
  cxxopts::Options options("allstep bench [-n N]",
                           "Times a float32 all-reduce on freshly filled memory, and checks its "
                           "sums. A time is the median of the slowest rank's.");
  const auto text = [](const char* preset) {
    return cxxopts::value<std::string>()->default_value(preset);
  };
  auto add = options.add_options();
  add("backend", "auto, shm, mpi or nccl", text("auto"), "NAME");
  add("bytes", "Sizes, which may end in K, M or G", text(kDefaultSizes), "LIST");
  add("memory", "bucket (the backend's own, as for gradients) or ordinary", text("bucket"), "KIND");
  add("rounds", "Timed rounds per size; 0 suits the size",
      cxxopts::value<std::uint16_t>()->default_value("0"), "N");
  add("json", "Print a JSON object per size");
  add("describe", "Print what is built in, and exit");
  add("h,help", "Print this help");
  return options;
}

void measure(const cxxopts::ParseResult& flags) {
  const auto sizes = parse_sizes(flags["bytes"].as<std::string>());
  const auto memory = flags["memory"].as<std::string>();
  if (memory != "bucket" && memory != "ordinary") {
    throw UsageError(concat("--memory takes bucket or ordinary, not \"", memory, '"'));
  }
  const GroupOptions options{.backend = flags["backend"].as<std::string>(), .pin = true};
  try {
    detail::read_request(options, detail::environment_variable);
  } catch (const Error& error) {
    throw UsageError(error.what());
  }

  const Group group = Group::from_environment(options);
  Report report(std::string(group.backend()), memory, group.size(), flags["json"].as<bool>());
  for (const std::size_t bytes : sizes) {
    std::unique_ptr<Subject> subject;
    if (group.device().is_cpu()) {
      subject = std::make_unique<HostMemory>(group, bytes, memory == "bucket");
    } else {
      subject = std::make_unique<DeviceMemory>(group, bytes);
    }
    const double seconds = median_seconds(*subject, bytes, flags["rounds"].as<std::uint16_t>());
    if (group.rank() == 0) report.add(bytes, seconds);
  }
}

void run(int argc, char** argv) {
  cxxopts::Options options = make_options();
  const auto flags = options.parse(argc, argv);
  if (!flags.unmatched().empty()) {
    throw UsageError(concat("unexpected argument \"", flags.unmatched().front(), '"'));
  }
  if (flags["help"].as<bool>()) {
    std::cout << options.help();
  } else if (flags["describe"].as<bool>()) {
    describe();
  } else {
    // The values repeat, so compressed they would say nothing of the link.
    ::setenv("ALLSTEP_COMPRESSION", "off", /*replace=*/0);
    measure(flags);
  }
}

int fail(const std::exception& error, int code) {
  std::cerr << concat("allstep-bench: ", error.what(), '\n');
  return code;
}

}  // namespace
}  // namespace allstep::bench

int main(int argc, char** argv) {
  namespace bench = allstep::bench;
  try {
    bench::run(argc, argv);
    return 0;
  } catch (const bench::UsageError& error) {
    return bench::fail(error, 2);
  } catch (const cxxopts::exceptions::exception& error) {
    return bench::fail(error, 2);
  } catch (const std::exception& error) {
    return bench::fail(error, 1);
  }
}
