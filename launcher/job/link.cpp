#include "launcher/job/link.h"
#include "common/address.h"
#include "common/host.h"

namespace allstep::launcher {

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
