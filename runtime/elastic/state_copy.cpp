#include "runtime/elastic/state_copy.h"

#include "common/text.h"
#include "runtime/base/dict_index.h"
#include "runtime/elastic/parcel.h"

namespace allstep::detail {
namespace {

[[noreturn]] void refuse_divided(const std::string& name) {
  throw Error(concat(name, " is divided among the ranks, so one of them cannot pass it on"));
}

class MemoryWriter final : public StateWriter {
 public:
  MemoryWriter(const Group& group, std::int64_t step) : group_(group), step_(step) {}

  Value take() { return Tuple{std::move(values_), std::move(tensors_)}; }

 private:
  const Group& group() const override { return group_; }
  std::int64_t step() const override { return step_; }
  bool is_in_memory() const override { return true; }

  void value(const std::string& name, const Value& value) override {
    values_.emplace_back(name, value);
  }
  void tensor(const std::string& name, const at::Tensor& tensor) override {
    tensors_.emplace_back(name, tensor.detach());
  }
  void first_ranks_tensor(const std::string& name, const at::Tensor& own) override {
    tensor(name, own);
  }
  void shard(const std::string& name, const at::Tensor& /*whole*/, std::int64_t /*begin*/,
             const at::Tensor& /*elements*/) override {
    refuse_divided(name);
  }
  void own_value(const std::string& name, const Value& /*value*/) override { refuse_divided(name); }

  const Group& group_;
  std::int64_t step_;
  Dict values_;
  Dict tensors_;
};

class MemoryReader final : public StateReader {
 public:
  MemoryReader(const Value& state, std::int64_t step)
      : values_(state[std::size_t{0}]), tensors_(state[1]), step_(step) {}

 private:
  std::int64_t step() const override { return step_; }
  bool is_in_memory() const override { return true; }

  bool has_value(const std::string& name) const override { return values_.find(name) != nullptr; }
  Value value(const std::string& name) const override {
    return cloned(values_[name], /*to_cpu=*/true);
  }
  at::Tensor tensor(const std::string& name) const override {
    const Value* found = tensors_by_name_.find(name);
    if (found == nullptr) throw Error("the job's state has no tensor " + name);
    return found->as<at::Tensor>().cpu();
  }
  std::vector<std::string> tensor_names() const override {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : tensors_.as<Dict>()) names.push_back(name);
    return names;
  }
  std::optional<Value> own_value(const std::string& name) const override { refuse_divided(name); }
  std::vector<Value> values_of_ranks(const std::string& name) const override {
    refuse_divided(name);
  }

  const Value& values_;
  const Value& tensors_;
  DictIndex tensors_by_name_{tensors_};
  std::int64_t step_;
};

}  // namespace

Value take_state(const Group& group, const TrackedObjects& objects, std::int64_t step) {
  Dict state;
  for (const auto& [name, object] : objects) {
    if (object->has_own_part()) continue;
    MemoryWriter writer(group, step);
    object->save_state(writer);
    state.emplace_back(name, writer.take());
  }
  return state;
}

void load_state(const Value& state, const TrackedObjects& objects, std::int64_t step) {
  for (const auto& [name, object] : objects) {
    if (!object->has_own_part()) object->load_state(MemoryReader(state[name], step));
  }
}

}  // namespace allstep::detail
