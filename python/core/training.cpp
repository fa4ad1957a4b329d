// The replica, and what a training loop uses around it.

#include <allstep/metrics.h>
#include <allstep/optimizers.h>
#include <allstep/replica.h>
#include <allstep/sampler.h>

#include "python/core/convert.h"
#include "runtime/nn/batch_norm.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using OptionalTensor = const std::optional<at::Tensor>&;

std::unique_ptr<Replica> make_replica(const Group& group, NamedTensors parameters,
                                      std::function<NamedTensors()> buffers, double bucket_mb,
                                      std::optional<std::uint64_t> seed,
                                      const std::string& non_finite,
                                      std::optional<std::pair<double, std::int64_t>> scaling,
                                      bool sync_buffers) {
  ReplicaOptions options{.bucket_mb = bucket_mb, .seed = seed, .sync_buffers = sync_buffers};
  options.non_finite = choose<NonFinite>("non_finite", non_finite,
                                         {{"auto", NonFinite::Auto},
                                          {"stop", NonFinite::Stop},
                                          {"skip", NonFinite::Skip},
                                          {"ignore", NonFinite::Ignore}});
  if (scaling) options.loss_scaling = {scaling->first, scaling->second};
  return collective([&](const Call& call) {
    return std::make_unique<Replica>(
        group, detail::Model{std::move(parameters), std::move(buffers)}, options, call);
  });
}

void bind_replica(py::module_& module) {
  py::class_<StepResult>(module, "StepResult", "What all ranks know of a step when it ends.")
      .def_readonly("weights", &StepResult::weights)
      .def_readonly("non_finite_ranks", &StepResult::non_finite_ranks);
  py::class_<Replica, detail::Stateful>(module, "Replica")
      .def(py::init(&make_replica))
      .def(
          "begin_step",
          [](Replica& replica, const std::vector<double>& weights, int micro_batches) {
            collective([&](const Call& call) { replica.begin_step(weights, micro_batches, call); });
          },
          "weights"_a, "micro_batches"_a,
          "Collective. Opens a step of several calls, whose weights will add up to `weights`.")
      .def("_backward",
           [](Replica& replica,
              const std::vector<std::pair<std::optional<at::Tensor>, double>>& pairs) {
             std::vector<Term> terms;
             terms.reserve(pairs.size());
             for (const auto& [loss, weight] : pairs)
               terms.push_back({loss.value_or(at::Tensor()), weight});
             collective([&](const Call& call) { replica.backward(terms, call); });
           })
      .def(
          "skip",
          [](Replica& replica) { collective([&](const Call& call) { replica.skip(call); }); },
          "Takes the place of forward and backward on a rank that has no samples.")
      .def(
          "clip_grad_norm",
          [](Replica& replica, double max_norm) {
            return collective(
                [&](const Call& call) { return replica.clip_grad_norm(max_norm, call); });
          },
          "max_norm"_a, "Collective. Clips the global gradient, and returns the norm that it had.")
      .def_property_readonly("group", &Replica::group, py::return_value_policy::copy)
      .def_property_readonly("steps", &Replica::steps)
      .def_property_readonly("last_step", &Replica::last_step, py::return_value_policy::copy)
      .def_property_readonly("loss_scale", &Replica::loss_scale)
      .def_property_readonly("shared_generator", &Replica::shared_generator);
}

/// Takes its groups from a torch.optim.Optimizer's, which schedulers change between steps.
class GroupedOptimizer : public Optimizer {
 public:
  GroupedOptimizer(Replica& replica, std::string algorithm, const Groups& groups, Sharding sharding,
                   const Call& call)
      : Optimizer(replica, groups, sharding, call), algorithm_(std::move(algorithm)) {}

  static Groups read(const std::string& algorithm, const py::list& groups) {
    Groups result;
    for (const py::handle group : groups) {
      result.push_back(
          {group["params"].cast<std::vector<at::Tensor>>(), options_in(algorithm, group)});
    }
    return result;
  }

  void set_groups(const py::list& groups) {
    Groups current = read(algorithm_, groups);
    param_groups_.clear();
    for (auto& [parameters, options] : current) {
      param_groups_.emplace_back(std::move(parameters), options.clone());
    }
  }

 private:
  static detail::Hyperparameters options_in(const std::string& algorithm, py::handle group) {
    const auto number = [&](const char* key) { return group[key].cast<double>(); };
    if (algorithm == "sgd") {
      return SGDOptions{number("lr"), number("momentum"), number("dampening"),
                        number("weight_decay"), group["nesterov"].cast<bool>()};
    }
    const auto [beta1, beta2] = group["betas"].cast<std::pair<double, double>>();
    if (algorithm == "adam") {
      return AdamOptions{number("lr"), beta1, beta2, number("eps"), number("weight_decay")};
    }
    return AdamWOptions{number("lr"), beta1, beta2, number("eps"), number("weight_decay")};
  }

  std::string algorithm_;
};

void bind_optimizer(py::module_& module) {
  py::class_<GroupedOptimizer, detail::Stateful>(module, "Optimizer", py::multiple_inheritance())
      .def(py::init([](Replica& replica, const std::string& algorithm, const py::list& groups,
                       const std::string& name) {
        const auto sharding = choose<Sharding>(
            "sharding", name,
            {{"auto", Sharding::Auto}, {"on", Sharding::On}, {"off", Sharding::Off}});
        const auto read = GroupedOptimizer::read(algorithm, groups);
        return collective([&](const Call& call) {
          return std::make_unique<GroupedOptimizer>(replica, algorithm, read, sharding, call);
        });
      }))
      .def("set_groups", &GroupedOptimizer::set_groups)
      .def("step",
           [](GroupedOptimizer& optimizer, const py::list& groups) {
             optimizer.set_groups(groups);
             collective([&](const Call& call) { optimizer.step(call); });
           })
      .def_property_readonly("sharded", &GroupedOptimizer::sharded)
      .def_property_readonly("state_bytes", &GroupedOptimizer::state_bytes);
}

void bind_sampler(py::module_& module) {
  py::class_<DistributedSampler, detail::Stateful>(module, "DistributedSampler")
      .def(py::init([](const Group& group, std::int64_t size, std::int64_t batch_size, bool shuffle,
                       std::uint64_t seed, bool drop_last, std::int64_t min_batch) {
             return DistributedSampler(group, size,
                                       {batch_size, shuffle, seed, drop_last, min_batch});
           }),
           "group"_a, "size"_a, py::kw_only(), "batch_size"_a = 1, "shuffle"_a = true, "seed"_a = 0,
           "drop_last"_a = false, "min_batch"_a = 1)
      .def("epoch", &DistributedSampler::epoch, "epoch"_a, "This rank's share of each batch.")
      .def("_next_pass",
           [](DistributedSampler& sampler) {
             std::vector<std::vector<std::size_t>> shares;
             sampler.reset();
             while (auto share = sampler.next(0)) shares.push_back(std::move(share->indices));
             return shares;
           })
      .def("seek", &DistributedSampler::seek, "steps"_a, "Leaves out the job's first batches.")
      .def_property_readonly("steps_per_epoch", &DistributedSampler::steps_per_epoch)
      .def_property_readonly("first_epoch", &DistributedSampler::first_epoch);
}

void bind_metrics(py::module_& module) {
  py::class_<Metrics::Mean>(module, "Mean")
      .def_readonly("value", &Metrics::Mean::value)
      .def_readonly("weight", &Metrics::Mean::weight)
      .def("__repr__", [](const Metrics::Mean& mean) {
        return py::str("Mean(value={}, weight={})").format(mean.value, mean.weight);
      });
  py::class_<Metrics, detail::Stateful>(module, "Metrics", "Weighted means over batches and ranks.")
      .def(py::init<Group>(), "group"_a)
      .def(
          "add",
          [](Metrics& metrics, const std::string& name,
             const std::variant<at::Tensor, double>& mean, double weight) {
            std::visit([&](const auto& value) { metrics.add(name, value, weight); }, mean);
          },
          "name"_a, "mean"_a, "weight"_a)
      .def(
          "compute",
          [](const Metrics& metrics) {
            return collective([&](const Call& call) { return metrics.compute(call); });
          },
          "Collective. Everything that any rank added since the last reset().")
      .def("reset", &Metrics::reset);
}

at::Tensor batch_norm(const Group& group, const at::Tensor& input, OptionalTensor weight,
                      OptionalTensor bias, OptionalTensor mean, OptionalTensor variance,
                      double momentum, double eps) {
  const at::Tensor none;
  return collective([&](const Call& call) {
    return detail::sync_batch_norm(group, input, weight.value_or(none), bias.value_or(none),
                                   mean.value_or(none), variance.value_or(none), momentum, eps,
                                   call);
  });
}

}  // namespace

void bind_training(py::module_& module) {
  const py::class_<detail::Stateful> stateful(module, "Stateful");
  bind_replica(module);
  bind_optimizer(module);
  bind_sampler(module);
  bind_metrics(module);
  module.def("sync_batch_norm", batch_norm);
}

}  // namespace allstep::python
