#include "runtime/verify/step_record.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <allstep/safetensors.h>

#include <algorithm>
#include <array>
#include <limits>

#include "common/text.h"

namespace allstep::detail {
namespace {

constexpr std::int64_t kLargestSample = 4096;

/// What the names of each list begin with in the file.
constexpr auto kRecordedLists = std::to_array<std::pair<const char*, NamedTensors StepRecord::*>>({
    {"gradient", &StepRecord::gradients},
    {"weight", &StepRecord::weights},
    {"buffer", &StepRecord::buffers},
    {"layer", &StepRecord::layers},
    {"attribute", &StepRecord::attributes},
    {"generator", &StepRecord::generators},
});

template <typename Number>
std::vector<Number> elements_of(const at::Tensor& vector) {
  const auto* first = vector.const_data_ptr<Number>();
  return {first, first + vector.numel()};
}

}  // namespace

bool StepRecord::has_overflowed() const {
  return !applies || std::ranges::any_of(gradients, [](const auto& named) {
    return !named.second.isfinite().all().template item<bool>();
  });
}

void StepRecord::save(const Path& file) const {
  const std::vector<double> fields{static_cast<double>(replica), applies ? 1.0 : 0.0,
                                   is_last ? 1.0 : 0.0, epsilon};
  NamedTensors all{{"fields", at::tensor(fields)}, {"counts", at::tensor(counts)}};
  if (loss.defined()) all.emplace_back("loss", loss);
  for (const auto& [prefix, list] : kRecordedLists) {
    for (const auto& [name, tensor] : this->*list)
      all.emplace_back(concat(prefix, '/', name), tensor);
  }
  for (const auto& [key, rows] : draws) {
    all.emplace_back("draw/" + key, at::tensor(std::vector(rows.begin(), rows.end())));
  }
  save_safetensors(file, all);
}

StepRecord StepRecord::load(const Path& file) {
  const NamedTensors all = load_safetensors(file);
  const std::vector<double> fields = elements_of<double>(find_tensor(all, "fields"));
  StepRecord record{.replica = static_cast<int>(fields.at(0)),
                    .applies = fields.at(1) != 0,
                    .is_last = fields.at(2) != 0,
                    .epsilon = fields.at(3),
                    .loss = find_tensor(all, "loss"),
                    .counts = elements_of<double>(find_tensor(all, "counts"))};
  for (const auto& [path, tensor] : all) {
    const std::string name = path.substr(path.find('/') + 1);
    for (const auto& [prefix, list] : kRecordedLists) {
      if (path.starts_with(concat(prefix, '/'))) (record.*list).emplace_back(name, tensor);
    }
    if (!path.starts_with("draw/")) continue;
    const std::vector<std::int64_t> rows = elements_of<std::int64_t>(tensor);
    record.draws[name] = {rows.begin(), rows.end()};
  }
  return record;
}

at::Tensor find_tensor(const NamedTensors& tensors, const std::string& name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  return found == tensors.end() ? at::Tensor() : found->second;
}

at::Tensor as_doubles(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().cpu();
  return (plain.is_complex() ? at::view_as_real(plain.resolve_conj()) : plain)
      .to(at::kDouble)
      .flatten();
}

at::Tensor sample_of(const at::Tensor& tensor) {
  // An odd stride does not stay in one column of a matrix whose width is a power of two.
  const std::int64_t stride = (tensor.numel() / kLargestSample) | 1;
  const at::Tensor sample = tensor.detach().flatten().slice(0, 0, tensor.numel(), stride);
  return sample.is_floating_point() ? sample.cpu().clone() : as_doubles(sample);
}

double epsilon_of(at::ScalarType type) {
  switch (at::toRealValueType(type)) {
    case at::kDouble:
      return std::numeric_limits<double>::epsilon();
    case at::kFloat:
      return std::numeric_limits<float>::epsilon();
    case at::kHalf:
      return std::numeric_limits<at::Half>::epsilon();
    default:
      return at::isFloatingType(type) ? float(std::numeric_limits<at::BFloat16>::epsilon()) : 0;
  }
}

}  // namespace allstep::detail
