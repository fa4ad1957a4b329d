#include "runtime/optim/stock_optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "common/text.h"
#include "runtime/base/dict_index.h"

namespace allstep::detail {
namespace {

torch::serialize::InputArchive archive_in(const at::Tensor& bytes, at::Device device) {
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
}

Dict fields_of(torch::serialize::InputArchive& archive) {
  Dict fields;
  for (const std::string& key : archive.keys()) {
    c10::IValue field;
    archive.read(key, field);
    // An empty one stands in for a moment that is kept beside the archive.
    if (field.isTensor() && field.toTensor().numel() > 0)
      fields.emplace_back(key, field.toTensor());
    if (field.isInt()) fields.emplace_back(key, field.toInt());
    if (field.isDouble()) fields.emplace_back(key, field.toDouble());
  }
  return fields;
}

/// The archive's bytes cannot be compared: it names parameters by their addresses.
Dict comparable(const torch::optim::Optimizer& optimizer, const at::Tensor& bytes) {
  torch::serialize::InputArchive states;
  const bool has_states = archive_in(bytes, at::kCPU).try_read("state", states);
  Dict fields;
  for (int group = 0; const auto& options : optimizer.param_groups()) {
    fields.emplace_back(concat("lr of group ", group), options.options().get_lr());
    for (int index = 0; const at::Tensor& parameter : options.params()) {
      const auto address = reinterpret_cast<std::uintptr_t>(parameter.unsafeGetTensorImpl());
      torch::serialize::InputArchive state;
      if (has_states && states.try_read(std::to_string(address), state)) {
        fields.emplace_back(concat("parameter ", index, " of group ", group), fields_of(state));
      }
      ++index;
    }
    ++group;
  }
  return fields;
}

using StateFields = std::vector<std::pair<const char*, at::Tensor*>>;

/// Nothing for an optimizer that is not LibTorch's own.
StateFields tensors_in(torch::optim::OptimizerParamState& state) {
  namespace optim = torch::optim;
  const auto of_adam = [](auto& adam) -> StateFields {
    return {{"exp_avg", &adam.exp_avg()},
            {"exp_avg_sq", &adam.exp_avg_sq()},
            {"max_exp_avg_sq", &adam.max_exp_avg_sq()}};
  };
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) return of_adam(*adam);
  if (auto* adam = dynamic_cast<optim::AdamWParamState*>(&state)) return of_adam(*adam);
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state)) {
    return {{"momentum_buffer", &sgd->momentum_buffer()}};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    return {{"sum", &adagrad->sum()}};
  }
  if (auto* rms = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {{"square_avg", &rms->square_avg()},
            {"momentum_buffer", &rms->momentum_buffer()},
            {"grad_avg", &rms->grad_avg()}};
  }
  return {};
}

struct StockMoment {
  std::string name;
  at::Tensor parameter;
  at::Tensor* place;
};

std::vector<StockMoment> moments_in(torch::optim::Optimizer& optimizer) {
  std::vector<StockMoment> moments;
  for (int group = 0; const auto& options : optimizer.param_groups()) {
    for (int index = 0; const at::Tensor& parameter : options.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      for (const auto& [kind, place] :
           state != optimizer.state().end() ? tensors_in(*state->second) : StateFields()) {
        if (!place->defined() || place->layout() != at::kStrided) continue;
        moments.push_back(
            {concat("parameter ", index, " of group ", group, '/', kind), parameter, place});
      }
      ++index;
    }
    ++group;
  }
  return moments;
}

at::Tensor archive_of(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string text = std::move(stream).str();
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
}

/// The moments stay out of the archive, which would copy them several times on every rank.
TrackedValue::Taken take_stock_state(torch::optim::Optimizer& optimizer) {
  const std::vector<StockMoment> moments = moments_in(optimizer);
  Dict beside;
  beside.reserve(moments.size());
  const auto put_back = c10::make_scope_exit([&] {
    for (std::size_t index = beside.size(); index-- > 0;) {
      *moments[index].place = beside[index].second.as<at::Tensor>();
    }
  });
  for (const StockMoment& moment : moments) {
    beside.emplace_back(moment.name, *moment.place);
    *moment.place = at::empty({0});
  }
  const at::Tensor bytes = archive_of(optimizer);
  Dict trained = comparable(optimizer, bytes);
  trained.insert(trained.end(), beside.begin(), beside.end());
  return {.state = Tuple{bytes, beside}, .trained = std::move(trained)};
}

void restore_stock_state(torch::optim::Optimizer& optimizer, const Value& saved) {
  const bool all_in_archive = saved.is<at::Tensor>();  // As the first release wrote it.
  auto archive = archive_in((all_in_archive ? saved : saved[std::size_t{0}]).as<at::Tensor>(),
                            optimizer.param_groups().at(0).params().at(0).device());
  optimizer.state().clear();  // load() keeps what the archive lacks.
  optimizer.load(archive);
  if (all_in_archive) return;
  const DictIndex beside(saved[1]);
  for (const StockMoment& moment : moments_in(optimizer)) {
    const Value* found = beside.find(moment.name);
    if (found == nullptr) throw Error("the saved optimizer lacks " + moment.name);
    at::Tensor& tensor = *moment.place = found->as<at::Tensor>().to(moment.parameter.device());
    if (tensor.sizes() == moment.parameter.sizes() && !moment.parameter.is_contiguous()) {
      tensor = at::empty_like(moment.parameter, tensor.options()).copy_(tensor);
    }
  }
}

}  // namespace

TrackedValue stock_optimizer_state(torch::optim::Optimizer& optimizer) {
  return {.take = [&optimizer] { return take_stock_state(optimizer); },
          .restore = [&optimizer](const Value& saved) { restore_stock_state(optimizer, saved); },
          .keep =
              [&optimizer] {
                std::vector<double> rates;
                for (const auto& group : optimizer.param_groups())
                  rates.push_back(group.options().get_lr());
                return [&optimizer, rates] {
                  for (std::size_t group = 0; group < rates.size(); ++group) {
                    optimizer.param_groups().at(group).options().set_lr(rates[group]);
                  }
                };
              }};
}

}  // namespace allstep::detail
