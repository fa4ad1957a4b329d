#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <functional>
#include <memory>

// The state that is no object of allstep's.
namespace allstep::detail {

std::unique_ptr<Stateful> replicated_state(std::function<Value()> save,
                                           std::function<void(const Value&)> restore);

std::unique_ptr<Stateful> per_sample_state(Group group, at::Tensor& state, std::int64_t dim);

/// Each rank's default generators. They are restored only on as many ranks and the same device
/// type.
std::unique_ptr<Stateful> random_state(Group group);

}  // namespace allstep::detail
