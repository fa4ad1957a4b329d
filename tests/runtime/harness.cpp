#include "tests/runtime/harness.h"

#include <cstdlib>
#include <utility>

#include "runtime/comm/connection.h"

namespace testing_allstep {
namespace {

namespace detail = allstep::detail;

const allstep::Group* the_world = nullptr;

/// Passes collectives on, but keeps its memory to itself.
class PrivateMemory : public detail::Communicator {
 public:
  explicit PrivateMemory(std::shared_ptr<Communicator> inner)
      : Communicator({inner->rank(), inner->size()}, inner->timeout()), inner_(std::move(inner)) {}

  std::string_view backend() const override { return "private"; }
  void extend_timeout(detail::Seconds extra) override { inner_->extend_timeout(extra); }

 private:
  detail::WorkPtr start(detail::Collective collective) override {
    auto& [operation, buffer, op, root, call, sequence, filled] = collective;
    switch (operation) {
      case detail::Operation::AllReduce:
        return inner_->all_reduce(buffer, op, call);
      case detail::Operation::Broadcast:
        return inner_->broadcast(buffer, root, call);
      case detail::Operation::AllGather:
        return inner_->all_gather(buffer, call);
      case detail::Operation::ReduceScatter:
        return inner_->reduce_scatter(buffer, op, call);
      default:
        return inner_->barrier(call);
    }
  }

  std::shared_ptr<Communicator> inner_;
};

struct Queued : detail::StreamSync {
  bool asynchronous() const override { return true; }
};

}  // namespace

const allstep::Group& world() { return *the_world; }

allstep::Group connect(Path path) {
  if (!device().is_cpu()) return allstep::Group::from_environment();
  detail::Connection connection = detail::connect({.device = "cpu"});
  if (path != Path::Shared) {
    connection.host = connection.tensors = std::make_shared<PrivateMemory>(connection.host);
  }
  if (path == Path::Queued) connection.stream_sync = std::make_shared<Queued>();
  return allstep::Group(std::move(connection));
}

OnCpus::OnCpus()
    : group_(allstep::Group::from_environment({.device = "cpu"})),
      before_(std::exchange(the_world, &group_)) {}

OnCpus::~OnCpus() { the_world = before_; }

Tensor normal(at::IntArrayRef shape, std::uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble).to(device());
}

Share uneven(std::int64_t rows, int turn) {
  const int ranks = world().size();
  const std::int64_t first = ranks > 1 && turn % 2 == 1 ? 0 : 1;
  const auto parts_before = [&](std::int64_t place) { return place * (2 * first + place - 1) / 2; };
  const auto boundary = [&](int place) { return rows * parts_before(place) / parts_before(ranks); };
  const int place = (world().rank() + turn / 2) % ranks;
  return {boundary(place), boundary(place + 1) - boundary(place)};
}

Bag::Bag(std::initializer_list<std::pair<std::string, std::vector<std::int64_t>>> shapes) {
  for (const auto& [name, shape] : shapes) add(name, normal(shape, parameters().size() + 100) / 2);
}

Tensor batch_of(int step) { return normal({23, 6}, step); }

void backward_on_share(allstep::Replica& replica, const Mlp& model, int step) {
  const Share share = uneven(23, step);
  if (share.count == 0) return replica.skip();
  replica.backward(model.loss(share.of(batch_of(step))), share.weight());
}

testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.defined() != expected.defined()) {
    return testing::AssertionFailure() << (actual.defined() ? "is defined" : "is undefined");
  }
  if (!actual.defined()) return testing::AssertionSuccess();
  if (actual.sizes() != expected.sizes() || actual.scalar_type() != expected.scalar_type()) {
    return testing::AssertionFailure() << "is " << actual.toString() << actual.sizes() << ", not "
                                       << expected.toString() << expected.sizes();
  }
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const Tensor difference =
      actual.cpu().to_dense().to(at::kDouble) - expected.cpu().to_dense().to(at::kDouble);
  const double error = difference.abs().max().item<double>();
  if (error <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "is off by " << error;
}

testing::AssertionResult same_gradients(const torch::nn::Module& ours,
                                        const torch::nn::Module& reference, double tolerance) {
  for (const auto& item : ours.named_parameters()) {
    if (!item->defined()) continue;
    auto result = near(item->grad(), reference.named_parameters()[item.key()].grad(), tolerance);
    if (!result) return result << ": the gradient of " << item.key();
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult identical_on_all_ranks(const Tensor& tensor) {
  const Tensor all = world().all_gather(tensor);
  return testing::AssertionResult(all.equal(all[0].expand_as(all))) << "differs between ranks";
}

testing::AssertionResult same_state(const torch::nn::Module& ours,
                                    const torch::nn::Module& reference, double tolerance) {
  auto expected = reference.named_parameters();
  expected.update(reference.named_buffers());
  testing::AssertionResult verdict = testing::AssertionSuccess();
  for (const auto& [name, tensor] : allstep::state_dict(ours)) {
    auto result = identical_on_all_ranks(tensor);
    if (result) result = near(tensor, expected[name], tolerance);
    if (verdict && !result) verdict = result << ": " << name;
  }
  return verdict;
}

testing::AssertionResult throws(const std::function<void()>& action,
                                const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const std::exception& error) {
    for (const std::string& part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << '"' << part << "\" is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

SharedFolder::SharedFolder() {
  std::string name = std::filesystem::temp_directory_path() / "allstep test é XXXXXX";
  if (world().rank() == 0 && ::mkdtemp(name.data()) == nullptr) throw std::runtime_error(name);
  path_ = allstep::broadcast(world(), name).as<std::string>();
}

SharedFolder::~SharedFolder() {
  if (std::uncaught_exceptions() == 0) world().barrier();
  std::error_code ignored;
  if (world().rank() == 0) std::filesystem::remove_all(path_, ignored);
}

}  // namespace testing_allstep

int main(int argc, char** argv) {
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  at::set_num_threads(1);
  const allstep::Group group = allstep::Group::from_environment();
  testing_allstep::the_world = &group;
  const bool failed = RUN_ALL_TESTS() != 0;
  // The launcher stops all ranks when one fails, which would cut their reports short.
  return group.any(failed) ? 1 : 0;
}
