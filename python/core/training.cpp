// The replica and its optimizers.

#include <allstep/optimizers.h>
#include <allstep/replica.h>

#include <algorithm>

#include "python/core/convert.h"
#include "python/core/fsdp.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using namespace py::literals;

void raise_in_operator(const char* message) {
  const py::gil_scoped_acquire held;
  py::set_error(core_attribute("Error"), message);
  throw py::error_already_set();
}

std::unique_ptr<Replica> make_replica(
    const Group& group, NamedTensors parameters, std::vector<std::string> sparse,
    std::function<std::optional<NamedTensors>()> changed_parameters, const py::object& buffers,
    std::function<bool(const at::Tensor&)> is_trained, double bucket_mb,
    std::optional<std::uint64_t> seed, const std::string& non_finite,
    std::optional<std::pair<double, std::int64_t>> scaling, bool sync_buffers, bool verify_replicas,
    bool reseed, const std::optional<std::string>& wire,
    const std::optional<std::string>& batch_norm, decltype(detail::Model::sync_layers) sync_layers,
    bool check_weights, const py::object& sharded) {
  ReplicaOptions options{.bucket_mb = bucket_mb,
                         .seed = seed,
                         .sync_buffers = sync_buffers,
                         .verify_replicas = verify_replicas,
                         .reseed = reseed,
                         .check_weights = check_weights};
  options.non_finite = choose<NonFinite>("non_finite", non_finite,
                                         {{"auto", NonFinite::Auto},
                                          {"stop", NonFinite::Stop},
                                          {"skip", NonFinite::Skip},
                                          {"ignore", NonFinite::Ignore}});
  if (wire) {
    options.wire = choose<at::ScalarType>("wire", *wire,
                                          {{"bfloat16", at::kBFloat16}, {"float32", at::kFloat}});
  }
  if (batch_norm) {
    options.batch_norm =
        choose<BatchNormMode>("batch_norm", *batch_norm,
                              {{"sync", BatchNormMode::Sync}, {"local", BatchNormMode::Local}});
  }
  if (scaling) options.loss_scaling = {scaling->first, scaling->second};
  // These keep only the weak proxy, and take the GIL when they are called or destroyed.
  const auto listing = [&](const char* method) {
    return py::module_::import("functools")
        .attr("partial")(py::module_::import("operator").attr("methodcaller")(method), buffers)
        .cast<std::function<NamedTensors()>>();
  };
  detail::Model model{.parameters = std::move(parameters),
                      .buffers = buffers.cast<std::function<NamedTensors()>>(),
                      .compared_buffers = listing("compared"),
                      .local_tensors = listing("local"),
                      .changed_parameters = std::move(changed_parameters),
                      .is_trained = std::move(is_trained),
                      .raise = raise_in_operator,
                      .sync_layers = std::move(sync_layers),
                      .sharded = sharded_parameters_of(sharded),
                      .sparse = std::move(sparse)};
  return collective([&](const Call& call) {
    return std::make_unique<Replica>(group, std::move(model), options, call);
  });
}

/// A getter that may wait for the device.
template <typename Result>
auto waiting(Result (Replica::*getter)() const) {
  return [getter](const Replica& replica) -> std::remove_cvref_t<Result> {
    const py::gil_scoped_release released;
    return (replica.*getter)();
  };
}

at::Tensor known(const at::Tensor& global_loss) {
  if (global_loss.defined()) return global_loss;
  throw Error(
      "the global loss is not known: no step has ended, or its loss adds up terms with different "
      "counts whose values the graph has not kept. Give backward() those terms in a list or dict");
}

const std::vector<double>& weights_in(detail::LastStep& step) {
  const py::gil_scoped_release released;
  step.fetch_weights();
  return step.weights;
}

void run_backward(Replica& replica, const detail::MicroBatch& micro_batch) {
  collective([&](const Call& call) { replica.state()->backward(micro_batch, call); });
}

void bind_step_result(py::module_& module) {
  using detail::LastStep;
  py::class_<LastStep>(module, "StepResult")
      .def_property_readonly("weights", &weights_in)
      .def_property_readonly("non_finite_ranks",
                             [](const LastStep& step) { return step.non_finite_ranks; })
      .def_property_readonly("loss", [](const LastStep& step) { return known(step.loss); })
      .def("__repr__", [](LastStep& step) {
        return py::str("StepResult(loss={}, weights={}, non_finite_ranks={})")
            .format(step.loss.defined() ? std::optional(step.loss.item<double>()) : std::nullopt,
                    weights_in(step), step.non_finite_ranks);
      });
}

void bind_replica(py::module_& module) {
  py::class_<Replica, detail::Stateful>(module, "Replica")
      .def(py::init(&make_replica))
      .def("_overlapping_bucket_bytes",
           [](const Replica& replica) {
             const detail::Exchange& exchange = replica.state()->reducer.exchange();
             std::vector<std::size_t> sizes;
             if (replica.group().size() == 1 || !exchange.overlaps()) return sizes;
             const auto& layout = replica.state()->reducer.order().layout();
             for (const auto& bucket : layout->buckets()) sizes.push_back(bucket.bytes());
             return sizes;
           })
      .def("_begin_step",
           [](Replica& replica, const std::optional<std::vector<double>>& weights,
              int micro_batches) {
             collective([&](const Call& call) {
               replica.state()->begin_step({weights, micro_batches}, call);
             });
           })
      .def("_backward_one",
           [](Replica& replica, const at::Tensor& loss, std::optional<double> weight,
              bool retain_graph) {
             run_backward(replica, {.losses = {{loss, weight}}, .retain_graph = retain_graph});
           })
      .def("_record_losses", [](Replica& replica) { replica.state()->losses.record_losses(); })
      .def("_take_recorded_losses",
           [](Replica& replica) {
             std::vector<at::Tensor> losses = replica.state()->losses.take_recorded_losses();
             for (const at::Tensor& loss : losses) known(loss);
             return losses;
           })
      .def("_finish_step",
           [](Replica& replica) {
             collective([&](const Call& call) { replica.state()->finish_step(call); });
           })
      .def("skip",
           [](Replica& replica) { collective([&](const Call& call) { replica.skip(call); }); })
      .def("_clip_grad_norm",
           [](Replica& replica, double max_norm) {
             return collective(
                 [&](const Call& call) { return replica.clip_grad_norm(max_norm, call); });
           })
      .def("_before_stock_update",
           [](Replica& replica) {
             collective([&](const Call& call) { replica.state()->update.begin_stock(call); });
           })
      .def("_has_sparse_gradients",
           [](const Replica& replica) {
             return std::ranges::any_of(
                 replica.state()->model.parameters().tensors(), [](const at::Tensor& parameter) {
                   return parameter.grad().defined() && parameter.grad().is_sparse();
                 });
           })
      .def("_guard_stock_update",
           [](Replica& replica, bool takes_found_inf) {
             const at::Tensor flag = collective([&](const Call& /*call*/) {
               return replica.state()->update.guard_stock(takes_found_inf);
             });
             return flag.defined() ? std::optional(flag) : std::nullopt;
           })
      .def("_leave_out",
           [](Replica& replica, detail::LeftOut parameters) {
             replica.state()->model.leave_out(std::move(parameters));
           })
      .def("_catch_up",
           [](Replica& replica) {
             const py::gil_scoped_release released;
             replica.state()->scaler.catch_up();
           })
      .def("_continue_at",
           [](Replica& replica, std::int64_t steps) { replica.state()->continue_at(steps); })
      .def("_resume_batch_norm",
           [](Replica& replica, const std::string& saved) {
             detail::ReplicaNorms& norms = replica.state()->norms;
             if (!norms.resume(saved)) return;
             collective([&](const Call& call) { norms.follow(/*after_forward=*/false, call); });
           })
      .def_property_readonly(
          "_batch_norm", [](const Replica& replica) { return replica.state()->norms.mode_name(); })
      .def("_request_shards",
           [](Replica& replica, std::uint32_t request) {
             collective(
                 [&](const Call& call) { replica.state()->norms.request_shards(request, call); });
           })
      .def("_serve_evaluation",
           [](Replica& replica, bool has_ended) {
             collective([&](const Call& call) {
               replica.state()->norms.serve_evaluation(has_ended, call);
             });
           })
      .def("_share_random_numbers",
           [](Replica& replica, bool share) {
             detail::RngStreams& random = replica.state()->rng;
             share ? random.share() : random.stop_sharing();
           })
      .def_property_readonly("group", &Replica::group, py::return_value_policy::copy)
      .def_property_readonly("steps", &Replica::steps)
      .def_property_readonly("last_step",
                             [](const Replica& replica) -> detail::LastStep {
                               const py::gil_scoped_release released;
                               return replica.state()->read_last_step();
                             })
      .def_property_readonly("loss_scale", waiting(&Replica::loss_scale))
      .def_property_readonly("skipped_steps", waiting(&Replica::skipped_steps))
      .def_property_readonly("shared_generator", &Replica::shared_generator);
}

/// Takes its groups from a torch.optim.Optimizer's, which schedulers change between steps.
class GroupedOptimizer : public Optimizer {
 public:
  using Optimizer::shards;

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
    const auto flag = [&](const char* key, bool otherwise) {
      return group.contains(key) ? static_cast<bool>(py::bool_(group[key])) : otherwise;
    };
    for (const char* option : {"amsgrad", "maximize", "capturable", "differentiable"}) {
      if (flag(option, false)) {
        throw py::value_error(std::string("allstep's optimizers have no ") + option +
                              ": use torch.optim's");
      }
    }
    const bool master_weights = flag("master_weights", false);
    if (algorithm == "sgd") {
      return SGDOptions{number("lr"),           number("momentum"),      number("dampening"),
                        number("weight_decay"), flag("nesterov", false), master_weights};
    }
    const auto [beta1, beta2] = group["betas"].cast<std::pair<double, double>>();
    if (!flag("decoupled_weight_decay", algorithm == "adamw")) {
      return AdamOptions{number("lr"),           beta1,         beta2, number("eps"),
                         number("weight_decay"), master_weights};
    }
    return AdamWOptions{number("lr"),           beta1,         beta2, number("eps"),
                        number("weight_decay"), master_weights};
  }

  std::string algorithm_;
};

void bind_optimizer(py::module_& module) {
  using detail::ParameterState;
  py::class_<ParameterState>(module, "ParameterState")
      .def(py::init<at::Tensor, std::int64_t, std::map<std::string, at::Tensor>>())
      .def_readonly("parameter", &ParameterState::parameter)
      .def_readonly("steps", &ParameterState::steps)
      .def_readonly("kinds", &ParameterState::kinds);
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
      .def("read_whole",
           [](GroupedOptimizer& optimizer) {
             return collective(
                 [&](const Call& call) { return optimizer.shards().read_whole(call); });
           })
      .def("parameters_with_state",
           [](GroupedOptimizer& optimizer) { return optimizer.shards().parameters_with_state(); })
      .def("consolidate",
           [](GroupedOptimizer& optimizer, bool want) {
             collective([&](const Call& call) { optimizer.shards().consolidate(want, call); });
           })
      .def("load_whole",
           [](GroupedOptimizer& optimizer, const detail::WholeState& state) {
             collective([&](const Call& call) { optimizer.shards().load_whole(state, call); });
           })
      .def_property_readonly("sharded", &GroupedOptimizer::sharded)
      .def_property_readonly("state_bytes", &GroupedOptimizer::state_bytes);
}

}  // namespace

void bind_training(py::module_& module) {
  const py::class_<detail::Stateful> stateful(module, "Stateful");
  module.def("fingerprint", detail::weight_fingerprint, py::call_guard<py::gil_scoped_release>());
  bind_step_result(module);
  bind_replica(module);
  bind_optimizer(module);
}

}  // namespace allstep::python
