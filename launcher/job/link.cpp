#include "launcher/job/link.h"

#include <filesystem>

#include "common/address.h"
#include "common/file.h"
#include "common/hmac.h"
#include "common/host.h"
#include "common/wire.h"

namespace allstep::launcher {
namespace {

/// Of the command, the folder in which it runs, and the scripts and configs that it names.
std::string digest_of_work(const JobSpec& job) {
  if (job.rendezvous.run_id != kUnnamedJob || job.rendezvous.max_nodes == 1) return "";
  std::error_code ignored;
  std::string work = wire::pack(std::filesystem::current_path(ignored).string(), job.command);
  for (const std::string& word : job.command) {
    if ((word.ends_with(".py") || word.ends_with(".toml")) &&
        std::filesystem::is_regular_file(word, ignored)) {
      wire::append(work, try_read_file(word).value_or(""));
    }
  }
  return hmac("work", work);
}

}  // namespace

std::unique_ptr<CoordinatorLink> make_link(const JobSpec& job) {
  if (job.layer == Layer::BelowMpirun) return make_remote_link(job);
  const Rendezvous& rendezvous = job.rendezvous;
  std::optional<bool> must_host = rendezvous.is_host;
  if (rendezvous.node_rank) must_host = *rendezvous.node_rank == 0;
  if (rendezvous.max_nodes == 1) must_host = true;

  if (must_host ? *must_host : net::is_this_machine(rendezvous.host)) {
    if (auto port = Port::reserve(rendezvous.port)) return make_host_link(job, std::move(*port));
    if (must_host)
      throw Error(concat("port ", rendezvous.port, " is in use by another allstep job"));
  }
  return make_remote_link(job);
}

Join make_join(const JobSpec& job) {
  const Rendezvous& rendezvous = job.rendezvous;
  return {.run_id = rendezvous.run_id,
          .work = digest_of_work(job),
          .host = host_name(),
          .role = job.role,
          .identity = random_bytes(16),
          .node_rank = rendezvous.node_rank.value_or(-1),
          .min_nodes = rendezvous.min_nodes,
          .max_nodes = rendezvous.max_nodes,
          .workers = job.workers,
          .mpi_rank = job.rank};
}

}  // namespace allstep::launcher
