#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace allstep::standin {

/// As CUDA's, a seed and an offset.
at::Generator make_generator();
const at::Generator& default_generator();

/// A CPU generator for one operator. It follows from the seed and offset of `generator`, or of the
/// default one, whose offset moves on.
at::Generator draw_from(const std::optional<at::Generator>& generator);

}  // namespace allstep::standin
