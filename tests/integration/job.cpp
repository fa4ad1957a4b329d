// A worker for whole-job tests: `job MODE [RANK]`. Each rank prints one JSON object.

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "collectives/store_gather.h"
#include "common/text.h"
#include "runtime/bootstrap/cores.h"
#include "runtime/bootstrap/environment.h"
#include "runtime/bootstrap/foreign_groups.h"
#include "runtime/bootstrap/plugins.h"
#include "runtime/comm/comm.h"
#include "tests/integration/regression.h"

namespace allstep::test {
namespace {

using detail::Communicator;
using Json = nlohmann::json;

/// Passes all-reduces on, and keeps them for a look.
class Spy final : public Communicator {
 public:
  explicit Spy(std::shared_ptr<Communicator> real)
      : Communicator({real->rank(), real->size()}, real->timeout()), real_(std::move(real)) {}

  std::string_view backend() const override { return real_->backend(); }
  void extend_timeout(detail::Seconds extra) override { real_->extend_timeout(extra); }

  std::vector<detail::WorkPtr> sums;

 private:
  detail::WorkPtr start(detail::Collective what) override {
    if (what.operation == detail::Operation::Broadcast) {
      return real_->broadcast(what.buffer, what.root, what.call);
    }
    return sums.emplace_back(real_->all_reduce(what.buffer, what.op, what.call));
  }

  std::shared_ptr<Communicator> real_;
};

bool has_loaded(const std::string& library) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(library) != std::string::npos) return true;
  }
  return false;
}

Json describe(const Group& group) {
  const at::Device device = group.device();
  return {{"rank", group.rank()},
          {"size", group.size()},
          {"local_rank", group.local_rank()},
          {"local_size", group.local_size()},
          {"host", detail::host_name()},
          {"backend", group.backend()},
          {"device", device.is_cpu() ? "cpu" : detail::device_plugin().pci_address(device)},
          {"cores", detail::allowed_cores()},
          {"threads", at::get_num_threads()},
          {"loaded_mpi", has_loaded("libmpi.so")},
          {"loaded_cuda", has_loaded("libtorch_cuda.so")}};
}

/// Trains with and without sharding. In its first attempt `victim` is killed on the way.
Json train(int victim) {
  const Group group = Group::from_environment();
  const bool first_attempt =
      detail::environment_variable("TORCHELASTIC_RESTART_COUNT").value_or("0") == "0";
  const at::Tensor reference = Regression::reference();
  Json report = describe(group);
  for (const Sharding sharding : {Sharding::Off, Sharding::On}) {
    const Regression job(group.device(), group.rank());
    Replica replica(group, job.model(), Regression::kReplica, {});
    SGD optimizer(replica, Regression::kSgd, sharding);
    for (std::size_t step = 0; step < Regression::kBatchSizes.size(); ++step) {
      if (step == 3 && group.rank() == victim && first_attempt) std::raise(SIGKILL);
      optimizer.zero_grad();
      job.backward(replica, step);
      optimizer.step();
    }
    const at::Tensor weights = job.flat_weights();
    report["errors"].push_back((weights - reference).abs().max().item<double>());
    report["hashes"].push_back(
        detail::stable_hash({static_cast<const char*>(weights.data_ptr()), weights.nbytes()}));
  }
  report["distance_trained"] = (Regression().flat_weights() - reference).abs().max().item<double>();
  report["gradient_bytes"] = 2 * Regression::kBatchSizes.size() * reference.nbytes();
  return report;
}

/// Holds backward before its last gradient until the buckets that have left so far are summed.
Json overlap() {
  detail::Connection connection = detail::connect({});
  const auto spy = std::make_shared<Spy>(connection.tensors);
  connection.tensors = spy;
  const Group group(std::move(connection));
  const Regression job(group.device());
  allstep::ReplicaOptions options = Regression::kReplica;
  options.check_weights = false;  // It gathers, which the Spy does not pass on.
  Replica replica(group, job.model(), options, {});
  Json report = describe(group);
  job.first_weight().register_hook([&](const at::Tensor& /*gradient*/) {
    for (const auto& sum : spy->sums) sum->wait();
    report["summed_during_backward"] = spy->sums.size();
  });
  job.backward(replica, 3);
  spy->sums.clear();
  return report;
}

/// Makes groups one after another and side by side.
Json groups() {
  const auto count_ranks = [](const Group& group, int weight) {
    const at::Tensor count = at::full({}, weight, at::dtype(at::kInt).device(group.device()));
    group.all_reduce(count);
    return count.item<int>();
  };
  Json sums;
  sums.push_back(count_ranks(Group::from_environment(), 1));
  const Group second = Group::from_environment();
  const Group third = Group::from_environment({.pin = true});
  sums.push_back(count_ranks(third, 2));
  sums.push_back(count_ranks(second, 3));
  Json report = describe(third);
  report["sums"] = sums;
  return report;
}

/// Sums the ranks within sub-groups of two kinds.
Json split() {
  const Group whole = Group::from_environment();
  Json report = describe(whole);
  for (const auto& [name, color] :
       {std::pair("by_pairs", whole.rank() / 2), std::pair("by_parity", whole.rank() % 2)}) {
    const Group part = whole.split(color).value();
    const at::Tensor sum = at::full({}, whole.rank(), at::dtype(at::kInt).device(part.device()));
    part.all_reduce(sum);
    report[name] = describe(part);
    report[name]["sum"] = sum.item<int>();
  }
  return report;
}

/// One rank exits with success, and without closing its group, while the others go on.
Json desert(int deserter) {
  const Group group = Group::from_environment();
  group.barrier();
  if (group.rank() == deserter) std::exit(0);
  group.barrier("one too many");
  return describe(group);
}

/// The same in a sub-group of all ranks but the first.
Json desert_sub_group(int deserter) {
  const Group whole = Group::from_environment();
  const std::optional<Group> part = whole.split(whole.rank() > 0 ? std::optional(0) : std::nullopt);
  if (whole.rank() == deserter) std::exit(0);
  if (part) part->barrier();
  return describe(whole);
}

/// One rank dies, with a code that the launcher accepts, while the others are in a collective.
Json survive(int victim) {
  const Group whole = Group::from_environment();
  Group group = whole;
  detail::Comm& state = whole.state();
  const int id = group.rank();
  const auto own_id = [&] {
    return at::full({}, id, at::dtype(at::kFloat).device(group.device()));
  };
  Json report;
  const auto note_flag = [&] {
    if (const at::Tensor flag = state.failure_flag(); flag.defined())
      report["flags"].push_back(flag.item<int>());
  };
  note_flag();
  group.barrier();
  if (id == victim) {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    std::_Exit(0);
  }
  try {
    const at::Tensor sum = own_id();
    group.all_reduce(sum);
    report["void_reads_as_nan"] = std::isnan(sum.item<float>());
    note_flag();
    state.throw_if_failed();
  } catch (const PeerError& error) {
    report["blamed"] = error.rank();
    report["died"] = error.cause() == PeerError::Cause::Died;
    std::vector<int> living = state.host().members().ids();
    std::erase(living, error.rank());
    group = Group(detail::connect_part(state.connection, "survivors", living, std::nullopt));
  }
  const at::Tensor sum = own_id();
  group.all_reduce(sum);
  report.update(describe(group));
  report.update({{"id", group.state().global_rank(group.rank())}, {"sum", sum.item<int>()}});
  return report;
}

Json run_mode(const std::string& mode, int chosen) {
  if (mode == "train") return train(chosen);
  if (mode == "overlap") return overlap();
  if (mode == "groups") return groups();
  if (mode == "split") return split();
  if (mode == "desert") return desert(chosen);
  if (mode == "desert_sub_group") return desert_sub_group(chosen);
  if (mode == "survive") return survive(chosen);
  throw Error("unknown mode " + mode);
}

}  // namespace
}  // namespace allstep::test

int main(int argc, char** argv) {
  using namespace allstep::test;
  try {
    const std::string mode = argc > 1 ? argv[1] : "";
    const int chosen = argc > 2 ? std::stoi(argv[2]) : -1;
    std::cout << run_mode(mode, chosen).dump() + '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  }
}
