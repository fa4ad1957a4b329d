// Sending values between ranks.

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <allstep/gather.h>

#include <algorithm>
#include <numeric>

#include "runtime/comm/comm.h"
#include "runtime/comm/tensor_buffer.h"
#include "runtime/objects/answered.h"
#include "runtime/objects/message.h"
#include "runtime/objects/results.h"
#include "runtime/objects/shared_settings.h"

namespace allstep {
namespace {

using detail::IncomingMessage;
using detail::MessageSize;
using detail::OutgoingMessage;
using detail::Outline;

/// Values travel in rounds of about this many bytes from all ranks together.
constexpr std::int64_t kRoundBytes = 4 << 20;
constexpr std::int64_t kLeastPartBytes = 32 << 10;
constexpr std::int64_t kHarmlessPadding = 1 << 20;

std::span<std::byte> memory_of(const at::Tensor& bytes) {
  return {static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes()};
}

Call labelled(const Call& call, const char* label) {
  return call.label.empty() ? call.as(label) : call;
}

/// Collective. The next piece of the root's message, of which `left` bytes are still to come.
at::Tensor broadcast_piece(const Group& group, int root, OutgoingMessage& mine, std::int64_t left,
                           const Call& call) {
  at::Tensor piece = at::empty({std::min(left, kRoundBytes)}, at::kByte);
  if (group.rank() == root) mine.send_into(memory_of(piece));
  group.broadcast(piece, root, call);
  return piece;
}

/// Collective.
Value broadcast_message(const Group& group, OutgoingMessage& mine, int root, bool root_receives,
                        const Call& call) {
  const at::Tensor size = at::tensor({mine.size().outline, mine.size().total});
  group.broadcast(size, root, call);
  const auto* lengths = size.const_data_ptr<std::int64_t>();
  IncomingMessage roots({lengths[0], lengths[1]});
  for (std::int64_t left = lengths[1]; left > 0; left -= kRoundBytes) {
    const at::Tensor piece = broadcast_piece(group, root, mine, left, call);
    if (root_receives || group.rank() != root) roots.receive_from(memory_of(piece));
  }
  return roots.take();
}

/// One gather of values. Making it is collective, and tells each rank what the others will send.
class Gathering {
 public:
  Gathering(const Group& group, Outline outline, std::optional<int> to, std::uint64_t digest,
            const Call& call)
      : group_(group), call_(labelled(call, "gather")), mine_(std::move(outline)), to_(to) {
    const std::vector<std::int64_t> own{mine_.size().outline, mine_.size().total, to.value_or(-1),
                                        static_cast<std::int64_t>(digest)};
    const at::Tensor all = group.all_gather(at::tensor(own), call_);
    for (int rank = 0; rank < group.size(); ++rank) {
      const std::int64_t* theirs = all.const_data_ptr<std::int64_t>() + rank * own.size();
      sizes_.push_back({theirs[0], theirs[1]});
      if (theirs[2] != own[2]) to_.reset();
      digests_agree_ = digests_agree_ && theirs[3] == own[3];
    }
  }

  bool digests_agree() const { return digests_agree_; }

  /// Collective.
  detail::Gathered run() {
    for (const MessageSize size : sizes_) {
      left_.push_back(size.total);
      if (to_.value_or(group_.rank()) == group_.rank()) incoming_.emplace_back(size);
    }
    while (std::ranges::max(left_) > 0) run_round();
    detail::Gathered gathered{.only_to = to_};
    for (IncomingMessage& message : incoming_) gathered.values.push_back(message.take());
    return gathered;
  }

 private:
  void run_round() {
    const auto longest = std::ranges::max_element(left_);
    const std::int64_t most = std::max(kRoundBytes / group_.size(), kLeastPartBytes);
    const std::int64_t part = std::min(*longest, most - most % detail::kMessageAlignment);
    std::vector<std::size_t> filled(left_.size());
    std::ranges::transform(left_, filled.begin(),
                           [&](std::int64_t left) { return std::min(left, part); });
    const std::int64_t useful = std::reduce(filled.begin(), filled.end());
    if (!to_ && part * group_.size() > 2 * useful + kHarmlessPadding) {
      const auto root = static_cast<int>(longest - left_.begin());
      incoming_[root].receive_from(
          memory_of(broadcast_piece(group_, root, mine_, *longest, call_)));
      *longest = incoming_[root].left();
      return;
    }

    if (!parts_.defined()) parts_ = at::empty({part * group_.size()}, at::kByte);
    const at::Tensor parts = parts_.narrow(0, 0, part * group_.size());
    mine_.send_into(memory_of(parts).subspan(group_.rank() * part, part));
    detail::Communicator& host = group_.state().host();
    group_.state().wait(to_ ? host.gather(detail::buffer_of(parts), *to_, filled, call_)
                            : host.all_gather(detail::buffer_of(parts), call_));
    for (std::size_t rank = 0; rank < left_.size(); ++rank) {
      left_[rank] -= static_cast<std::int64_t>(filled[rank]);
      if (incoming_.empty()) continue;
      incoming_[rank].receive_from(memory_of(parts).subspan(rank * part, filled[rank]));
    }
  }

  const Group& group_;
  Call call_;
  OutgoingMessage mine_;
  std::optional<int> to_;
  bool digests_agree_ = true;
  std::vector<MessageSize> sizes_;
  std::vector<std::int64_t> left_;
  std::vector<IncomingMessage> incoming_;
  at::Tensor parts_;  ///< No round's are longer than the first's.
};

}  // namespace

std::vector<Value> gather_each(const Group& group, const Value& value, const Call& call) {
  const detail::Answers::Question question(group.state(), "gather_each", call);
  return settled_for_ranks(
      question, Gathering(group, Outline::of(value), std::nullopt, 0, call).run().values);
}

detail::Gathered detail::gather_results(const Group& group, Outline outline, std::optional<int> to,
                                        const Call& call) {
  SharedSettings& settings = SharedSettings::of(group.state());
  settings.declare_for_results();
  Gathering gathering(group, std::move(outline), to, settings.digest(), call);
  if (!gathering.digests_agree()) settings.check(group, call);
  return gathering.run();
}

Value broadcast(const Group& group, const Value& value, int root, const Call& caller) {
  const detail::Answers::Question question(group.state(), "broadcast of a value", caller);
  const Value nothing;
  OutgoingMessage mine(Outline::of(group.rank() == root ? value : nothing));
  return settled(question,
                 broadcast_message(group, mine, question.root(root), /*root_receives=*/true,
                                   labelled(caller, "broadcast")));
}

Value detail::broadcast_state(const Group& group, const Value& value, int root, const Call& call) {
  const Value nothing;
  OutgoingMessage mine(Outline::of(group.rank() == root ? value : nothing, Outline::Sparse::Kept));
  const Value received = broadcast_message(group, mine, root, /*root_receives=*/false, call);
  return group.rank() == root ? value : received;
}

}  // namespace allstep
