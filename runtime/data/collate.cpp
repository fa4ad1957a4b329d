#include <ATen/ops/pad_sequence.h>
#include <ATen/ops/tensor.h>
#include <allstep/collate.h>
#include <allstep/error.h>

#include "common/text.h"

namespace allstep {

PaddedBatch pad_collate(const std::vector<at::Tensor>& sequences, double padding) {
  if (sequences.empty()) throw Error("pad_collate() has no sequences: skip() an empty share");
  std::vector<std::int64_t> lengths;
  for (const at::Tensor& sequence : sequences) {
    if (sequence.dim() == 0 || sequence.sizes().slice(1) != sequences[0].sizes().slice(1)) {
      throw Error(detail::concat("pad_collate() pads the first dimension only, but sequence ",
                                 lengths.size(), " is ", sequence.sizes(), " and sequence 0 is ",
                                 sequences[0].sizes()));
    }
    lengths.push_back(sequence.size(0));
  }
  return {at::pad_sequence(sequences, /*batch_first=*/true, padding),
          at::tensor(lengths, at::kLong)};
}

}  // namespace allstep
