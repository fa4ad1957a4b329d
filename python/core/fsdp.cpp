// Passes the runtime's calls for sharded parameters on to Python, where FSDP2 is.

#include "python/core/fsdp.h"

#include <tuple>

namespace allstep::python {
namespace {

class FsdpParameters final : public detail::ShardedParameters {
 public:
  // Unlike an object, a function that was cast takes the GIL when it is destroyed.
  explicit FsdpParameters(const py::object& model)
      : attribute_(py::module_::import("functools")
                       .attr("partial")(py::module_::import("builtins").attr("getattr"), model)
                       .cast<decltype(attribute_)>()) {}

  std::vector<detail::ParameterShard> shards() const override {
    using Numbers = std::vector<std::int64_t>;
    using Fields = std::tuple<std::string, at::Tensor, Numbers, Numbers, std::int64_t, bool, bool>;
    std::vector<detail::ParameterShard> all;
    for (const auto& [name, local, sizes, strides, begin, is_alias, is_replica] :
         call<std::vector<Fields>>("shards")) {
      all.push_back({name, local, {sizes, strides, begin}, is_alias, is_replica});
    }
    return all;
  }
  at::Tensor whole(const std::string& name) const override {
    return call<at::Tensor>("whole", name);
  }
  std::optional<int> find(const at::Tensor& leaf) const override {
    return call<std::optional<int>>("find", leaf);
  }
  void serve(std::int64_t request) override { call("serve", request); }
  void open_step() override { call("open_step"); }
  void begin_backward(double factor) override { call("begin_backward", factor); }
  void end_micro_batch(bool is_last) override { call("end_micro_batch", is_last); }
  NotFinite find_not_finite() override {
    auto [ranks, parameter] = call<std::pair<std::vector<int>, std::string>>("find_not_finite");
    return {std::move(ranks), std::move(parameter)};
  }
  std::vector<at::Tensor> commit_step(const std::vector<at::Tensor>& divisors,
                                      const std::vector<int>& ranks_with_samples) override {
    return call<std::vector<at::Tensor>>("commit_step", divisors, ranks_with_samples);
  }
  void drop_step(bool clears_grad) override { call("drop_step", clears_grad); }
  at::Tensor gradient_norm() override { return call<at::Tensor>("gradient_norm"); }
  void divide_gradients(const at::Tensor& divisor) override { call("divide_gradients", divisor); }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const py::gil_scoped_acquire held;
    const py::error_scope kept;  // Autograd leaves a failed backward's exception in the thread.
    return attribute_(method)(arguments...).template cast<Result>();
  }

  std::function<py::object(const char*)> attribute_;
};

}  // namespace

std::shared_ptr<detail::ShardedParameters> sharded_parameters_of(const py::object& model) {
  return model.is_none() ? nullptr : std::make_shared<FsdpParameters>(model);
}

}  // namespace allstep::python
