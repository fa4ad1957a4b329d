#include "runtime/data/read_ahead_check.h"

namespace allstep::detail {
namespace {

/// Batches that the loop passes over after its first step hide a lead for a while.
constexpr int kMostDraws = 8;

}  // namespace

void ReadAheadCheck::observe(const Draw& draw) {
  if (draw.on_other_thread) verdict_ = Verdict::Ahead;
  if (verdict_ != Verdict::Open || (draw.batches == 0 && !draw.exhausted)) return;
  if (draw.is_first) first_ = draw;
  if (shows_a_lead(draw)) {
    verdict_ = Verdict::Ahead;
  } else if (rules_out_a_lead(draw) || ++observed_ == kMostDraws) {
    verdict_ = Verdict::InStep;
  }
  first_was_repeated_ = !draw.is_first && draw.batches >= first_.batches;
}

bool ReadAheadCheck::shows_a_lead(const Draw& draw) const {
  // An epoch's last step may have fewer batches anyway, so only the micro-batches can tell.
  if (draw.exhausted) {
    return !first_was_repeated_ && first_.batches > 1 && first_.micro_batches < first_.batches;
  }
  return draw.batches < first_.batches && !rules_out_a_lead(draw);
}

bool ReadAheadCheck::rules_out_a_lead(const Draw& draw) const {
  if (draw.exhausted) return false;
  if (draw.is_first) return draw.batches == 1;
  return first_.micro_batches == first_.batches && draw.micro_batches == draw.batches;
}

}  // namespace allstep::detail
