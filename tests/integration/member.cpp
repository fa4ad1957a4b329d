// A worker for jobs with --min-ranks, whose only state is its step. Files in the working directory
// steer it: "stop" ends the job, and "order-ID" holds a word for that member.

#include <ATen/ops/full.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <thread>

#include "common/exit_codes.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep::test {
namespace {

using detail::concat;
using namespace std::chrono_literals;

void print(const std::string& line) { std::cout << line + '\n' << std::flush; }

class Member {
 public:
  int run() {
    print(concat("ready ", id_, ' ', getpid()));
    follow_order();
    std::exception_ptr failure;
    for (bool changed = state_.is_joining();; changed = true) {
      if (failure) print(concat("asking ", id_));
      const auto now = changed ? state_.regroup(std::exchange(failure, {}))
                               : detail::Regrouped{.first_joiner = group_.size()};
      try {
        step_ = state_.reduce<std::int64_t>({step_}, ReduceOp::Max, {})[0];
        state_.membership().caught_up();
        report(now);
        if (now.too_few) return detail::kTooFewRanksCode;
        if (train()) return 0;
      } catch (const PeerError&) {
        if (std::filesystem::exists("naive")) throw;
        failure = std::current_exception();
      }
    }
  }

 private:
  void report(const detail::Regrouped& now) {
    if (half_) {
      try {
        half_->barrier();
        throw std::logic_error("a sub-group has outlived its generation");
      } catch (const Error& error) {
        if (!detail::contains(error.what(), "split the group again"))
          throw std::logic_error(error.what());
      }
    }
    half_.reset();
    half_ = group_.split(group_.rank() % 2);
    sum_ids(group_);
    print(concat("rank ", group_.rank(), " of ", detail::join(state_.host().members().ids(), ","),
                 " holders ", now.first_joiner, " step ", step_, " on ", group_.backend()));
  }

  void sum_ids(const Group& group) const {
    const at::Tensor sum = at::full({1000}, id_, at::dtype(at::kFloat).device(group.device()));
    group.all_reduce(sum);
    const auto total = sum[999].item<float>();
    group.state().throw_if_failed();
    const std::vector<int>& ids = group.state().host().members().ids();
    if (total != static_cast<float>(std::accumulate(ids.begin(), ids.end(), 0)))
      throw std::logic_error(concat("a wrong sum: ", total));
  }

  /// Until the job is stopped, or a joiner waits.
  bool train() {
    while (!group_.any(std::filesystem::exists("stop"))) {
      follow_order();
      sum_ids(*half_);
      sum_ids(group_);
      ++step_;
      std::this_thread::sleep_for(20ms);
      if (group_.any(state_.membership().joiner_waits())) return false;
    }
    return true;
  }

  std::string order() const {
    std::string word;
    std::ifstream(concat("order-", id_)) >> word;
    return word;
  }

  void follow_order() const {
    const std::string word = order();
    if (word == "throw") throw std::runtime_error(concat("a mistake on ", id_));
    if (word == "ecc") throw std::runtime_error("CUDA error: uncorrectable ECC error encountered");
    if (word == "crash") std::raise(SIGSEGV);
    if (word == "twice") Group::from_environment();
    if (word == "work") group_.extend_timeout(60s);
    if (word != "pause" && word != "work") return;
    print(concat("pausing ", id_));
    while (order() == word) std::this_thread::sleep_for(10ms);
  }

  Group group_ = Group::from_environment();
  detail::Comm& state_ = group_.state();
  int id_ = state_.global_rank(group_.rank());
  std::optional<Group> half_;
  std::int64_t step_ = 0;
};

}  // namespace
}  // namespace allstep::test

int main() {
  try {
    return allstep::test::Member().run();
  } catch (const std::exception& error) {
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  }
}
