#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "runtime/kernels/fingerprints.h"
#include "runtime/reducer/bucket_order.h"

namespace allstep::detail {

/// Chooses what the ranks compare of the parameters that have no bucket, as their gradients are
/// sparse. A step must not cost more for a larger table, so it compares the rows that the step
/// before has used, and a window of a fixed size that goes round the tables.
class SparseCheck {
 public:
  SparseCheck(const Parameters& parameters, const BucketOrder& order)
      : parameters_(parameters), order_(order) {}

  /// After the model or the ranks have changed.
  void start_over();
  /// A step has ended, and its gradients are in `.grad`.
  void notice_gradients();
  /// Whether a table has been written since the last call, in another way than an optimizer does.
  bool has_unusual_writes();

  /// Adds the fingerprints of the rows in the last step's gradients, once.
  void sample_rows(std::vector<Fingerprints>& sample);
  /// Adds the fingerprints of the tables: `whole`, or of the window for a `turn` of so many steps.
  void sample_tables(bool whole, std::int64_t turn, int steps,
                     std::vector<Fingerprints>& sample) const;

 private:
  struct Table {
    std::int64_t version = 0;
    const void* address = nullptr;
    std::int64_t usual_writes = 0;  ///< By how much the version grew when it last did.
    bool awaits_update = false;     ///< It has had a gradient since then.
    at::Tensor used;                ///< The indices of the last gradient.
  };

  const Parameters& parameters_;
  const BucketOrder& order_;
  std::map<int, Table> tables_;
};

}  // namespace allstep::detail
