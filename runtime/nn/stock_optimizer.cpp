#include "runtime/nn/stock_optimizer.h"

#include <ATen/ops/from_blob.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <sstream>
#include <string>

#include "common/text.h"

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
    if (field.isTensor()) fields.emplace_back(key, field.toTensor());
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

}  // namespace

TrackedValue stock_optimizer_state(torch::optim::Optimizer& optimizer) {
  const auto take = [&optimizer] {
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    std::ostringstream stream;
    archive.save_to(stream);
    std::string text = std::move(stream).str();
    const at::Tensor bytes = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
    return TrackedValue::Taken{.state = bytes, .identical = comparable(optimizer, bytes)};
  };
  const auto restore = [&optimizer](const Value& saved) {
    auto archive =
        archive_in(saved.as<at::Tensor>(), optimizer.param_groups().at(0).params().at(0).device());
    optimizer.state().clear();  // load() keeps what the archive lacks.
    optimizer.load(archive);
  };
  const auto rates = std::make_shared<std::vector<double>>();
  return {.take = take,
          .restore = restore,
          .mark = [&optimizer, rates] { *rates = learning_rates(optimizer); },
          .rewind = [&optimizer, rates] { set_learning_rates(optimizer, *rates); }};
}

std::vector<double> learning_rates(const torch::optim::Optimizer& optimizer) {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  return rates;
}

void set_learning_rates(torch::optim::Optimizer& optimizer, const std::vector<double>& rates) {
  for (std::size_t group = 0; group < std::min(rates.size(), optimizer.param_groups().size());
       ++group) {
    optimizer.param_groups()[group].options().set_lr(rates[group]);
  }
}

}  // namespace allstep::detail
