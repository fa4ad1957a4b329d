#include "runtime/data/micro_batcher.h"

#include <algorithm>

#include "collectives/diagnosis.h"
#include "common/text.h"

namespace allstep::detail {

MicroBatcher::MicroBatcher(std::int64_t micro_batch_size, std::int64_t least)
    : size_(micro_batch_size), least_(std::min(least, micro_batch_size)) {
  if (size_ < 0 && !is_automatic()) {
    throw Error(concat("micro_batch_size must be positive or automatic, not ", size_));
  }
}

std::vector<SampleRange> MicroBatcher::cut(SampleRange samples) const {
  if (samples.size() == 0) return {};
  if (!is_fixed()) return cut_evenly(samples, (samples.size() - 1) / limit_ + 1);
  std::vector<SampleRange> ranges;
  for (std::int64_t begin = samples.begin; begin < samples.end; begin = ranges.back().end) {
    const bool is_last = samples.end - begin - size_ < least_;
    ranges.push_back({begin, is_last ? samples.end : begin + size_});
  }
  return ranges;
}

void MicroBatcher::warn_of_idle_ranks(const Group& group, std::int64_t batch_size) const {
  if (!is_fixed() || group.rank() != 0) return;
  const std::int64_t count = std::ssize(cut({0, batch_size}));
  if (count >= group.size()) return;
  const std::int64_t fitting = batch_size / group.size();
  warn(concat("with micro_batch_size = ", size_, ", a batch of ", batch_size, " has work for only ",
              count, " of the ", group.size(), " ranks, and the others stay idle: ",
              fitting > 0 ? concat("lower it to ", fitting, ", or ") : "", "raise the batch size"));
}

std::vector<SampleRange> cut_evenly(SampleRange samples, std::int64_t count) {
  const auto border = [&](std::int64_t part) {
    return samples.begin + samples.size() * part / count;
  };
  std::vector<SampleRange> ranges;
  ranges.reserve(count);
  for (std::int64_t part = 0; part < count; ++part) {
    ranges.push_back({border(part), border(part + 1)});
  }
  return ranges;
}

}  // namespace allstep::detail
