#include "launcher/job/environment.h"
#include "common/address.h"
#include "common/status_channel.h"
#include "common/worker_variables.h"
#include "launcher/protocol/channel.h"

namespace allstep::launcher {
namespace {

std::string own_gpu(const Environment& environment, int local_rank) {
  const auto visible = environment.find("CUDA_VISIBLE_DEVICES");
  if (visible == environment.end()) return std::to_string(local_rank);
  return split(visible->second, ",").at(local_rank);
}

}  // namespace

Environment worker_environment(const JobSpec& job, const Start& start, int local_rank,
                               const std::string& error_file, const StatusListener& status) {
  Environment environment = job.environment;
  const auto set = [&](const char* name, const auto& value) { environment[name] = concat(value); };
  set("TORCHELASTIC_RESTART_COUNT", start.restarts);
  set("TORCHELASTIC_MAX_RESTARTS", start.max_restarts);
  set("TORCHELASTIC_RUN_ID", job.rendezvous.run_id);
  set("MASTER_ADDR", start.master_addr.empty() ? job.rendezvous.host : start.master_addr);
  set("MASTER_PORT", start.master_port);
  set("RANK", start.first_rank + local_rank);
  set("WORLD_SIZE", start.world_size);
  set("LOCAL_RANK", job.virtual_local_rank ? 0 : local_rank);
  set("LOCAL_WORLD_SIZE", job.workers);
  set("GROUP_RANK", start.node_rank);
  set("GROUP_WORLD_SIZE", start.nodes);
  set("ROLE_NAME", job.role);
  set("ROLE_RANK", start.first_role_rank + local_rank);
  set("ROLE_WORLD_SIZE", start.role_size);
  set("TORCHELASTIC_ERROR_FILE", error_file);
  // For torch.distributed rank 0 hosts the store, so none of its keys survives a restart.
  set("TORCHELASTIC_USE_AGENT_STORE", "False");
  environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  // A set of strings then has one order on all ranks, and again when a later launch resumes.
  environment.try_emplace("PYTHONHASHSEED", "0");
  if (job.virtual_local_rank) set("CUDA_VISIBLE_DEVICES", own_gpu(job.environment, local_rank));

  if (start.store_port != 0) {
    set(kStoreVariable, net::name_endpoint(environment.at("MASTER_ADDR"), start.store_port));
  } else if (!start.store_socket.empty()) {
    set(kStoreVariable, start.store_socket);
  }
  set(kJobSecretVariable, workers_secret(job.rendezvous.secret, start.nonce));
  set(kLaunchVariable, start.launch_id);
  set(kStatusVariable, status.variable_for(start.first_rank + local_rank));
  set(kStampVariable, worker_stamp([&](const std::string& name) {
        const auto found = environment.find(name);
        return found == environment.end() ? std::nullopt : std::optional(found->second);
      }));
  return environment;
}

}  // namespace allstep::launcher
