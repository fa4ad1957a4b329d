#include "trainer/loop/memory.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "common/cpus.h"
#include "runtime/api/internal.h"
#include "trainer/loop/agreement.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

/// The host's memory, with swap and within the limits of this process's control groups.
std::uint64_t host_memory() {
  struct sysinfo machine{};
  if (::sysinfo(&machine) != 0) return UINT64_MAX / 2;
  std::uint64_t bytes = std::uint64_t{machine.totalram} * machine.mem_unit;
  for (const Path& group : detail::control_groups()) {
    const std::string limit = detail::try_read_file(group / "memory.max").value_or("");
    bytes = std::min(bytes, detail::to_number<std::uint64_t>(detail::trim(limit)).value_or(bytes));
  }
  return bytes + std::uint64_t{machine.totalswap} * machine.mem_unit;
}

/// What RLIMIT_DATA counts, touched or not.
std::uint64_t private_bytes() {
  constexpr std::size_t kDataField = 5;
  const auto fields = detail::split(detail::try_read_file("/proc/self/statm").value_or(""), " ");
  if (fields.size() <= kDataField) return 0;
  return detail::to_number<std::uint64_t>(fields[kDataField]).value_or(0) * ::getpagesize();
}

std::string gigabytes(double bytes) { return concat(rounded_number(bytes / 1e9), " GB"); }

std::string remedy(const Config& config) {
  const std::string& name = config.model.name;
  const char* size = config.custom   ? "the sizes in [task]"
                     : name == "mlp" ? "model.hidden"
                     : name == "gpt" ? "model.width, model.layers or model.context"
                     : name.empty()  ? "the sizes in model.arguments"
                                     : "data.resize";
  return concat("Lower ", size, ", or on CPUs the number of ranks (-n).");
}

}  // namespace

MemoryCap::MemoryCap(int local_ranks) {
  ::getrlimit(RLIMIT_DATA, &before_);
  rlimit capped = before_;
  capped.rlim_cur =
      std::min<rlim_t>(capped.rlim_cur, private_bytes() + host_memory() / local_ranks);
  ::setrlimit(RLIMIT_DATA, &capped);
}

MemoryCap::~MemoryCap() { ::setrlimit(RLIMIT_DATA, &before_); }

void require_room_to_train(const TrainerJob& job) {
  if (!job.group.device().is_cpu()) return;
  const OptimizerConfig& optimizer = job.config.optimizer;
  const double moments = optimizer.name != "sgd" ? 2 : optimizer.momentum > 0 ? 1 : 0;
  // A lower bound on the memory for training: the moments may be sharded over all ranks.
  double bytes = 0;
  for (const at::Tensor& parameter : distinct_parameters(*job.model)) {
    const double copies = parameter.requires_grad() ? 2 + moments / job.group.size() : 1;
    bytes += static_cast<double>(parameter.nbytes()) * copies * job.group.local_size();
  }
  const auto available = static_cast<double>(host_memory());
  run_on_all(job.group, [&] {
    if (bytes <= available) return;
    refuse("the model is too large for memory: with its gradients and optimizer it takes at least ",
           gigabytes(bytes), " on ", counted(job.group.local_size(), "rank"), ", and the host has ",
           gigabytes(available), ".\n", remedy(job.config));
  });
}

std::optional<std::string> explain_out_of_memory(const std::string& message, const Config& config) {
  if (!detail::tells_of_failed_allocation(message)) return std::nullopt;
  return concat(
      "the model or a batch is too large for memory: ", message, "\n", remedy(config),
      " For a batch, lower train.micro_batch_size or train.batch_size, or raise train.accumulate.");
}

}  // namespace allstep::trainer
