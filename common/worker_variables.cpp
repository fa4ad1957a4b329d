#include "common/worker_variables.h"

#include <allstep/error.h>

#include "common/hash.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

/// Every launcher that we know of changes at least one of these for its workers.
std::string place_hash(const VariableLookup& variables) {
  std::uint64_t hash = 0;
  for (const char* name :
       {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE",
        "TORCHELASTIC_ERROR_FILE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE",
        "PMI_RANK", "SLURM_STEP_ID"}) {
    hash = mix(hash, stable_hash(variables(name).value_or("")));
  }
  return concat(std::hex, hash, '-');
}

}  // namespace

std::string worker_stamp(const VariableLookup& variables) {
  return place_hash(variables) + variables("MASTER_PORT").value_or("");
}

bool has_own_stamp(const VariableLookup& variables) {
  const auto stamp = variables(kStampVariable);
  return !stamp || stamp->starts_with(place_hash(variables));
}

std::optional<net::Endpoint> launcher_store(const VariableLookup& variables) {
  const auto text = variables(kStoreVariable);
  const auto stamp = variables(kStampVariable);
  if (!text || (stamp && *stamp != worker_stamp(variables))) return std::nullopt;
  try {
    net::Endpoint store = net::parse_endpoint(*text);
    if (store.port.value_or(0) != 0 || store.host.starts_with('@')) return store;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): one message serves for all mistakes.
  }
  throw Error(
      concat(kStoreVariable, '=', *text, " is not HOST:PORT or @NAME; allstep run sets it"));
}

}  // namespace allstep::detail
