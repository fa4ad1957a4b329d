#pragma once

#include <allstep/replica.h>

#include <list>
#include <map>
#include <vector>

#include "runtime/kernels/fingerprints.h"
#include "runtime/reducer/reducer.h"

// Gradients that a replica does not reduce, and that must not make the ranks differ.
namespace allstep::detail {

/// What a rank brings into a step from outside. It counts once, so the ranks must agree on it.
class ExternalGradients {
 public:
  /// Waits for the device if there are any external_grads.
  void add(const std::vector<GradState>& grads);
  void add(const ExternalGrads& external_grads);

  std::uint64_t digest() const;

  /// Collective. Throws on all ranks, naming the first difference among those that `count`.
  void require_agreement(const Group& group, const Parameters& parameters, bool count,
                         const Call& call) const;

 private:
  std::vector<int> kept_;  ///< The parameters that have the last step's gradient.
  std::map<int, std::uint64_t> fingerprints_;  ///< Zeros are left out.
};

/// Leaves of the loss that are no parameters of the replica, such as a loss's own. Their gradients
/// stay local, which is right for an input, but not for anything that is then updated.
class ExternalParameters {
 public:
  void note(const std::vector<at::Tensor>& leaves, const Parameters& parameters);
  /// Whether note() has found any since the last call that are still there, and meant to be
  /// trained.
  bool needs_check(const Model& model);

  /// Collective. Throws on all ranks if one that has been updated differs between them.
  void check(const Group& group, const Model& model, const Parameters& parameters,
             const Call& call);

 private:
  struct Leaf {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Fingerprints first_seen;  ///< LibTorch's optimizers write past the version counter.
  };

  std::list<Leaf> leaves_;
  bool noted_ = false;
};

}  // namespace allstep::detail
