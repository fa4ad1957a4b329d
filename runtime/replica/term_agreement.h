#pragma once

#include <allstep/group.h>

#include "runtime/loss/reading.h"
#include "runtime/loss/term_table.h"

// The collectives that the terms of a loss take only when they are new, or refused.
namespace allstep::detail {

/// This rank's losses of one micro-batch, and what was read from them.
struct ReadLosses {
  std::span<const LabelledLoss> losses;
  const Reading& reading;
  const ReadOptions& options;

  std::string expression() const;
};

/// Collective. Has the table learn all ranks' terms, and compares the values of those that should
/// be the same on all ranks.
std::optional<Refusal> learn_terms(const Group& group, TermTable& table, const TermLists& lists,
                                   const ReadLosses& own, const Call& call);

/// Collective. Throws on all ranks, and shows what each has read. Without a `refusal`, it is that
/// of the first rank with an obstacle.
[[noreturn]] void refuse_losses(const Group& group, std::optional<Refusal> refusal,
                                const ReadLosses& own, const Call& call);

std::string refusal_message(const Refusal& refusal, const std::vector<std::string>& lines,
                            const Call& call);

/// Collective. Throws on all ranks if one has a `complaint`, or if the `claims` of all of them,
/// from claims_of(), contradict each other.
void settle_complaints(const Group& group, const std::string& complaint, const List& claims,
                       const Call& call);

}  // namespace allstep::detail
