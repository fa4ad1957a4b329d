#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>

#include "collectives/diagnosis.h"
#include "collectives/shm/communicator.h"
#include "common/text.h"
#include "runtime/bootstrap/environment.h"
#include "runtime/bootstrap/plugins.h"
#include "runtime/bootstrap/roster.h"
#include "runtime/bootstrap/tcp_store.h"
#include "runtime/group/connection.h"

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

std::string choose_device(const Request& request) {
  if (request.device != "auto") return request.device;
  if (has_other_device_plugin()) return "cuda";
  if (visible_gpus() == 0) return "cpu";
  if (has_plugin("cuda")) return "cuda";
  warn("there is a GPU, but this allstep was built without cuda support; using the CPU");
  return "cpu";
}

/// The steps of connect(), which all ranks take together.
class Connector {
 public:
  explicit Connector(const GroupOptions& options)
      : pin_(options.pin),
        request_(read_request(options, process_variable)),
        environment_(read_environment(process_variable)),
        store_(open_store()),
        roster_(call_roster()) {}

  Connection connect() {
    Connection connection;
    connection.local_rank = environment_.local_rank.value_or(roster_.local_rank());
    connection.local_size = environment_.local_size.value_or(roster_.local_size());
    if (cuda_ != nullptr) {
      connect_gpus(connection);
    } else {
      take_cores(allowed_cores());
      connection.host = connection.tensors = connect_cpus();
    }
    return connection;
  }

 private:
  std::shared_ptr<Store> open_store() {
    if (environment_.size == 1) return std::make_shared<LoneStore>();
    if (environment_.launcher == Launcher::Mpirun) {
      const bool has_master =
          environment_.master_address.starts_with('@') ||
          (!environment_.master_address.empty() && environment_.master_port != 0);
      const bool wants_mpi = request_.backend == "mpi" || !environment_.on_one_host();
      if (!has_master || (wants_mpi && has_plugin("mpi"))) return join_mpi();
    }
    return meet_at_master(environment_, request_.timeout);
  }

  Roster call_roster() {
    const std::string device = choose_device(request_);
    std::string problem;
    try {
      if (device == "cuda") {
        cuda_ = &device_plugin();
        cuda_->device_for(environment_.local_rank.value_or(0));
      }
    } catch (const Error& error) {
      problem = error.what();
    }
    return {*store_, environment_.rank, environment_.size, request_.backend, device, problem};
  }

  const std::shared_ptr<MpiWorld>& join_mpi() {
    if (!mpi_) mpi_ = mpi_plugin().join(request_.timeout);
    if (mpi_->rank() != environment_.rank || mpi_->size() != environment_.size) {
      throw Error(concat("the launcher made this rank ", environment_.rank, " of ",
                         environment_.size, ", but MPI calls it rank ", mpi_->rank(), " of ",
                         mpi_->size(), "; use the mpirun of ", mpi_plugin().version()));
    }
    return mpi_;
  }

  void take_cores(const Cores& cores) {
    const CoreShare share = roster_.share(*store_, cores);
    // Unlike allstep run and torchrun, these leave each rank to start a thread on every core.
    const bool undivided =
        environment_.launcher == Launcher::Mpirun || environment_.launcher == Launcher::Srun;
    if (undivided && !process_variable("OMP_NUM_THREADS") && at::get_num_threads() > share.count) {
      at::set_num_threads(std::max(share.count, 1));
    }
    const int threads = at::get_num_threads();
    spare_core_ = share.count > threads;
    if (pin_ && !share.own.empty() && share.count >= threads) pin_to(share.own);
  }

  std::shared_ptr<Communicator> shm() {
    return connect_shm(*store_, environment_.rank, environment_.size,
                       {.timeout = request_.timeout, .spare_core = spare_core_});
  }

  std::shared_ptr<Communicator> mpi() { return join_mpi()->connect({.timeout = request_.timeout}); }

  std::shared_ptr<Communicator> connect_cpus() {
    if (request_.backend != "mpi" && roster_.on_one_host()) return shm();
    if (request_.backend == "shm") {
      throw Error(concat("the backend shm needs all ranks on one host, but they are on ",
                         roster_.host_slots(), "; use the backend mpi"));
    }
    if (environment_.mpi_can_start || environment_.size == 1) return mpi();
    throw Error(
        concat(roster_.on_one_host() ? "the backend mpi needs"
                                     : "CPU ranks on several hosts need MPI, and so",
               " a start through mpirun:\n  mpirun -n ", environment_.size, " --host ",
               roster_.host_slots(), " --bind-to none ", own_command(),
               environment_.launcher == Launcher::Srun ? "\nor through srun --mpi=pmix" : ""));
  }

  void connect_gpus(Connection& connection) {
    connection.device = cuda_->device_for(connection.local_rank);
    take_cores(pin_ ? cores_near(cuda_->pci_address(connection.device), allowed_cores())
                    : allowed_cores());
    if (roster_.on_one_host()) {
      connection.host = shm();
    } else if (mpi_) {
      connection.host = mpi();
    }
    cuda_->connect(connection, *store_, environment_.rank, environment_.size, request_.timeout);
  }

  bool pin_;
  bool spare_core_ = false;
  Request request_;
  Environment environment_;
  DevicePlugin* cuda_ = nullptr;
  std::shared_ptr<MpiWorld> mpi_;
  std::shared_ptr<Store> store_;
  Roster roster_;
};

}  // namespace

Connection connect(const GroupOptions& options) { return Connector(options).connect(); }

}  // namespace allstep::detail
