#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>

#include "collectives/diagnosis.h"
#include "collectives/messages/tcp.h"
#include "collectives/setup_error.h"
#include "collectives/shm/communicator.h"
#include "collectives/stacks/reporter.h"
#include "common/text.h"
#include "runtime/bootstrap/device_choice.h"
#include "runtime/bootstrap/environment.h"
#include "runtime/bootstrap/foreign_groups.h"
#include "runtime/bootstrap/member.h"
#include "runtime/bootstrap/plugins.h"
#include "runtime/bootstrap/request.h"
#include "runtime/bootstrap/roster.h"
#include "runtime/bootstrap/tcp_store.h"
#include "runtime/comm/connection.h"

namespace allstep::detail {
namespace {

class LoneStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override { values_[key] = value; }
  std::string get(const std::string& key, int /*writer*/) override { return values_.at(key); }

 private:
  std::map<std::string, std::string> values_;
};

/// A word as a shell would read it back.
std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) || std::strchr("/.,:=_+-", c); };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  std::string text = "'";
  for (const char letter : word) text += letter == '\'' ? "'\\''" : std::string(1, letter);
  return text + "'";
}

std::string own_command() {
  std::vector<std::string> words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) words.push_back(shell_word(word));
  return join(words, " ");
}

void warn_if_meant_as_one_of_several(const Environment& environment) {
  if (environment.idle_tasks > 0) {
    return warn(
        concat("this process was started by hand in the shell of srun --pty, so it is a group "
               "of one; for ",
               environment.idle_tasks + 1, " ranks, start it with allstep run or srun"));
  }
  if (!environment_variable("MASTER_ADDR") || !environment_variable("MASTER_PORT")) return;
  warn(
      "MASTER_ADDR and MASTER_PORT are set, but RANK and WORLD_SIZE are not, so this process is a "
      "group of one; set them too (to 0 and 1, if that is meant)");
}

/// Takes all ranks through start-up together, and stays to connect any of them again.
class JobConnector final : public Connector, public std::enable_shared_from_this<JobConnector> {
 public:
  /// Collective.
  JobConnector(const GroupOptions& options, Environment environment, bool may_lack_mpi)
      : may_lack_mpi_(may_lack_mpi),
        request_(checking_setup([&] { return read_request(options, environment_variable); })),
        environment_(std::move(environment)),
        store_(open_store()),
        roster_(gather_roster()),
        local_rank_(environment_.local_rank.value_or(roster_.local_rank())) {
    if (plugin_ != nullptr)
      device_ = checking_setup([&] { return plugin_->device_for(local_rank_); });
    take_cores(options.pin);
  }

  /// Collective.
  Connection connect_whole_job() {
    Connection connection =
        is_elastic()
            ? connect_as_member(environment_, request_.timeout, remote_store_,
                                std::bind_front(&JobConnector::connect_members, shared_from_this()))
            : open(*store_, roster_, [&]() -> MpiWorld& { return *join_mpi(); });
    connection.local_rank = local_rank_;
    connection.local_size = environment_.local_size.value_or(roster_.local_size());
    if (remote_store_) remote_store_->finish_start_up();
    return connection;
  }

  Connection connect(const std::string& prefix, const std::vector<int>& ids) override {
    return connect(prefix, ids, std::nullopt);
  }

  Connection connect(const std::string& prefix, const std::vector<int>& ids,
                     std::optional<Seconds> timeout) {
    const Roster roster = roster_.subset(ids);
    std::unique_ptr<MpiWorld> world;
    const auto own_world = [&]() -> MpiWorld& {
      if (!world) world = mpi_->subset(ids);
      return *world;
    };
    // Groups that are formed side by side have the same prefix, but no member in common.
    PrefixStore part(store_, concat(prefix, ids.front(), '/'), ids);
    return open(store_ == mpi_ ? static_cast<Store&>(own_world()) : part, roster, own_world,
                timeout);
  }

 private:
  using WorldSource = std::function<MpiWorld&()>;

  bool is_elastic() const { return !environment_.member_socket.empty(); }

  /// Each generation has a roster of its own, since it may hold processes that no other has.
  Connection connect_members(const std::string& prefix, const std::vector<int>& ids,
                             std::shared_ptr<const AbortSignal> abort_signal) {
    remote_store_->set_abort_signal(std::move(abort_signal));
    PrefixStore part(store_, concat(prefix, "whole-", ids.front(), '/'), ids);
    const auto rank = static_cast<int>(std::ranges::find(ids, environment_.rank) - ids.begin());
    roster_ = Roster(part, rank, static_cast<int>(ids.size()), request_.backend,
                     plugin_ != nullptr ? "cuda" : "cpu", "");
    return open(part, roster_, []() -> MpiWorld& {
      throw SetupError(
          "MPI cannot survive the loss of a rank; choose another backend, or drop --min-ranks");
    });
  }

  std::shared_ptr<Store> open_store() {
    if (environment_.size == 1 && !is_elastic()) {
      if (environment_.launcher == Launcher::None) warn_if_meant_as_one_of_several(environment_);
      return std::make_shared<LoneStore>();
    }
    if (environment_.launcher == Launcher::Mpirun && !environment_.launcher_serves_store) {
      const bool has_master =
          environment_.master_address.starts_with('@') ||
          (!environment_.master_address.empty() && environment_.master_port != 0);
      if (!has_master || wants_mpi()) return join_mpi();
    }
    return remote_store_ = meet_at_master(environment_, request_.timeout);
  }

  bool wants_mpi() const {
    return environment_.launcher == Launcher::Mpirun &&
           (request_.backend == "mpi" || !environment_.on_one_host()) && has_plugin("mpi");
  }

  /// Connects several hosts. MPI would not survive a dead rank, so under --min-ranks CPUs make do
  /// with TCP.
  bool needs_mpi() const {
    if (is_elastic() && request_.backend == "auto") return false;
    if (may_lack_mpi_ && request_.backend == "auto" && !environment_.mpi_can_start) return false;
    return plugin_ == nullptr || mpi_ || wants_mpi();
  }

  Roster gather_roster() {
    std::string device = request_.device;
    std::string problem;
    try {
      if (device == "auto") device = choose_device();
      if (device == "cuda") {
        plugin_ = &device_plugin();
        plugin_->device_for(environment_.local_rank.value_or(0));
      }
    } catch (const Error& error) {
      problem = error.what();
    }
    if (is_elastic()) return {*store_, 0, 1, request_.backend, device, problem};
    return {*store_, environment_.rank, environment_.size, request_.backend, device, problem};
  }

  const std::shared_ptr<MpiWorld>& join_mpi() {
    if (!mpi_) mpi_ = mpi_plugin().join(request_.timeout);
    if (mpi_->rank() != environment_.rank || mpi_->size() != environment_.size) {
      throw SetupError(concat("the launcher made this rank ", environment_.rank, " of ",
                              environment_.size, ", but MPI calls it rank ", mpi_->rank(), " of ",
                              mpi_->size(), "; use the mpirun of ", mpi_plugin().version()));
    }
    return mpi_;
  }

  void take_cores(bool pin) {
    Cpus cores = allowed_cores();
    if (pin && plugin_ != nullptr) {
      Cpus near = cpus_near(plugin_->pci_address(device_), cores);
      if (!near.empty()) cores = std::move(near);
    }
    // Where ranks come and go, each of the launcher's places keeps its share.
    const int neighbours =
        is_elastic() ? environment_.local_size.value_or(1) : roster_.local_size();
    const CoreShare share = is_elastic() ? share_cores(std::vector(neighbours, cores), local_rank_)
                                         : roster_.share(*store_, cores);
    const int usable = std::min(share.count, cpu_quota() / neighbours);
    // Unlike allstep run and torchrun, the others leave each rank to start a thread on every core.
    const bool undivided =
        environment_.launcher != Launcher::None && environment_.launcher != Launcher::Torchrun;
    if (undivided && !environment_variable("OMP_NUM_THREADS") && at::get_num_threads() > usable) {
      at::set_num_threads(std::max(usable, 1));
    }
    const int threads = at::get_num_threads();
    spare_core_ = usable > threads;
    if (pin && !share.own.empty() && share.count >= threads) pin_to(share.own);
  }

  Connection open(Store& store, const Roster& roster, const WorldSource& world,
                  std::optional<Seconds> own_timeout = {}) {
    const Seconds timeout = own_timeout.value_or(request_.timeout);
    Connection connection{.connector = shared_from_this(),
                          .device = device_,
                          .local_rank = roster.local_rank(),
                          .local_size = roster.local_size()};
    if (request_.backend != "mpi" && roster.on_one_host()) {
      connection.host = connect_shm(store, roster.rank(), roster.size(),
                                    {.timeout = timeout, .spare_core = spare_core_});
    } else if (needs_mpi()) {
      if (plugin_ == nullptr) require_mpi();
      connection.host = world().connect(message_options(store, roster, timeout));
    } else {
      connection.host = messages::connect_tcp(store, roster.rank(), roster.size(),
                                              message_options(store, roster, timeout));
    }
    connection.tensors = connection.host;
    if (plugin_ != nullptr)
      plugin_->connect(connection, store, roster.rank(), roster.size(), timeout);
    return connection;
  }

  /// Collective. Rank 0's compression counts, since mpirun keeps variables from other hosts.
  messages::Options message_options(Store& store, const Roster& roster, Seconds timeout) const {
    if (roster.rank() == 0) store.set("compression", request_.compression);
    const std::string setting = store.get("compression", 0);
    using enum messages::Compression;
    return {.timeout = timeout,
            .compression = setting == "on"    ? On
                           : setting == "off" ? Off
                                              : Auto};
  }

  void require_mpi() const {
    if (request_.backend == "shm") {
      throw SetupError(concat("the backend shm needs all ranks on one host, but they are on ",
                              roster_.host_slots(), "; use the backend mpi"));
    }
    if (environment_.mpi_can_start || environment_.size == 1) return;
    throw SetupError(concat(
        roster_.on_one_host() ? "the backend mpi needs"
                              : "CPU ranks on several hosts need MPI, and so",
        " a start through ", environment_.launcher == Launcher::OtherMpirun ? "Open MPI's " : "",
        "mpirun:\n  mpirun -n ", environment_.size, " --host ", roster_.host_slots(),
        " --bind-to none ", own_command(),
        environment_.launcher == Launcher::Srun ? "\nor through srun --mpi=pmix" : ""));
  }

  bool may_lack_mpi_;
  Request request_;
  Environment environment_;
  DevicePlugin* plugin_ = nullptr;
  std::shared_ptr<MpiWorld> mpi_;
  std::shared_ptr<RemoteStore> remote_store_;
  std::shared_ptr<Store> store_;  ///< One of those two, or a LoneStore.
  Roster roster_;
  int local_rank_;
  c10::Device device_ = c10::kCPU;
  bool spare_core_ = false;
};

Connection connect_job(const GroupOptions& options, const VariableLookup& launcher_variables,
                       bool may_lack_mpi) {
  const StatusChannel launcher;
  const Environment environment = read_environment(launcher_variables);
  stacks::serve_launcher();
  try {
    Connection connection =
        std::make_shared<JobConnector>(options, environment, may_lack_mpi)->connect_whole_job();
    launcher.recovered();
    stacks::watch_progress(environment.rank, environment.size, connection.host->timeout());
    return connection;
  } catch (const PeerError& error) {
    report_blame(launcher, error);
    throw;
  } catch (const SetupError&) {
    throw;
  } catch (const Error& error) {
    throw PeerError(environment.rank, error.what());
  }
}

}  // namespace

Connection connect(const GroupOptions& options, const VariableLookup& launcher_variables) {
  return connect_job(options, launcher_variables, /*may_lack_mpi=*/false);
}

Connection connect_by_any_means(const GroupOptions& options,
                                const VariableLookup& launcher_variables) {
  return connect_job(options, launcher_variables, /*may_lack_mpi=*/true);
}

Connection connect_part(const Connection& whole, const std::string& name,
                        const std::vector<int>& ids, std::optional<Seconds> timeout) {
  auto* job = dynamic_cast<JobConnector*>(whole.connector.get());
  if (job == nullptr) throw Error("this group has no store through which its parts could meet");
  const std::string prefix = concat(whole.name, "generation-", whole.generation, '/', name);
  Connection part = job->connect(prefix, ids, timeout);
  part.name = prefix;
  return part;
}

}  // namespace allstep::detail
