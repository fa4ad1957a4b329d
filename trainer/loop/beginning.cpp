#include "trainer/loop/beginning.h"

#include <allstep/gather.h>

#include <algorithm>

#include "common/hash.h"
#include "common/worker_variables.h"
#include "runtime/api/internal.h"
#include "trainer/loop/agreement.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

void describe_for_joiners(const TrainerJob& job, const std::string& data) {
  ComparedKeys keys = compared_keys(job.config, job.arguments);
  keys.merge(compared_task_keys(job.config, job.context.settings.paths()));
  std::string names;  // A key that is unset on one side would not be compared.
  for (const auto& [name, value] : keys) names += name + ' ';
  keys["the checksum of the keys that are set"] = concat(std::hex, detail::stable_hash(names));
  keys["the data"] = data;
  detail::Admission::describe(job.group, Dict(keys.begin(), keys.end()));
}

}  // namespace

Identity identify_job(const TrainerJob& job) {
  std::string data;
  std::string init;
  run_on_all(job.group, [&] {
    data = job.task->fingerprint();
    const Path& file = job.config.model.init;
    if (is_present(file))
      init = concat("weights with the checksum ", std::hex, weights_fingerprint(file));
  });
  describe_for_joiners(job, data);
  const std::vector<std::string> seen = gather_texts(job.group, {data});
  for (int rank = 1; rank < job.group.size(); ++rank) {
    if (seen[rank] == seen[0]) continue;
    throw SharedError(concat("the ranks see different data: ", seen[0], " on rank ",
                             job.group.state().global_rank(0), ", but ", seen[rank], " on rank ",
                             job.group.state().global_rank(rank)));
  }
  if (!job.config.model.init.empty() && !job.group.any(init.empty())) {
    require_same(job.group, {{"model.init", init}});
  }
  // All ranks take rank 0's identity, since the paths in [task] may differ between hosts.
  Identity identity = identify(job.config, data, init);
  const Value first = broadcast(job.group, Dict(identity.begin(), identity.end()));
  for (const auto& [key, text] : first.as<Dict>()) identity[key] = text.as<std::string>();
  return identity;
}

std::vector<std::string> launches_of(const Group& group) {
  std::vector<std::string> mine;
  // torchrun keeps a folder for the launch, with attempt_N/RANK/error.json in it.
  const std::string file = detail::environment_variable("TORCHELASTIC_ERROR_FILE").value_or("");
  if (const auto name = detail::environment_variable(detail::kLaunchVariable)) {
    mine.push_back(in_quotes(*name));
  } else if (const std::size_t attempt = file.rfind("/attempt_"); attempt != std::string::npos) {
    mine.push_back(in_quotes(file.substr(0, attempt)));
  }
  std::vector<std::string> all = gather_texts(group, mine);
  std::ranges::sort(all);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

bool starts_over(const TrainerJob& job) {
  if (job.group.any(!job.arguments.restart)) return false;
  const std::vector<std::string> launches = launches_of(job.group);
  const auto restarts = detail::environment_variable("TORCHELASTIC_RESTART_COUNT");
  return !job.group.any(launches.empty() ? restarts.value_or("0") != "0"
                                         : OutputFolder::has_seen(job.paths, launches));
}

}  // namespace allstep::trainer
