#include "collectives/messages/link_probe.h"

#include "collectives/messages/memory.h"

namespace allstep::detail::messages {
namespace {

/// The first round does not count. It opens TCP's window, and uses up a traffic shaper's burst.
constexpr int kProbeRounds = 4;
constexpr std::size_t kBlockOfAHost = std::size_t{1} << 20;
/// The bytes of large collectives before the first measurement, the second, and each later one. The
/// second comes early, since a job's start may have kept the cores busy during the first.
constexpr std::array<std::uint64_t, 3> kBytesBeforeProbe{1 << 20, 64 << 20, std::uint64_t{2} << 30};
constexpr std::size_t kLargestSmallCollective = std::size_t{16} << 10;

std::size_t block_bytes_of(const Hosts& hosts, int rank) {
  return std::max(kBlockOfAHost / hosts.neighbours(rank).size(), kEagerBetweenHosts);
}

}  // namespace

LinkProbe::LinkProbe(Transport& transport, Link& link, Schedule schedule)
    : transport_(transport), link_(link), schedule_(std::move(schedule)) {
  const Hosts& hosts = link.hosts();
  const int rank = link.members().rank();
  const auto target_of = [&](int source) {
    return hosts.proxy((hosts.of_rank[source] + 1) % hosts.count(), source);
  };
  target_ = target_of(rank);
  for (int source = 0; source < link.members().size(); ++source) {
    if (target_of(source) == rank) sources_.push_back(source);
  }
  block_bytes_ = block_bytes_of(hosts, rank);
}

bool LinkProbe::is_due_before(const Collective& collective) {
  if (!link_.needs_rate()) return false;
  const bool is_large = collective.buffer.bytes() > kLargestSmallCollective;
  if (is_large) bytes_since_due_ += collective.buffer.bytes();
  if (bytes_since_due_ < kBytesBeforeProbe[std::min(times_due_, 2)]) return false;
  // A large collective may share its core with backward. A small one has a caller that waits.
  if (is_large && times_due_ > 0) return false;
  ++times_due_;
  bytes_since_due_ = 0;
  return true;
}

void LinkProbe::begin(const Collective& collective) {
  tag_ = collective.signature();
  const std::size_t received =
      sources_.empty() ? 0 : sources_.size() * block_bytes_of(link_.hosts(), sources_.front());
  blocks_ = message_memory(block_bytes_ + received);
  round_ = 0;
  best_rate_ = 0;
  const auto rate = std::make_shared<double>();
  // With the collective's tag for a number, it meets only ranks that have made the same call.
  agreement_ = {.operation = Operation::AllReduce,
                .buffer = {rate.get(), 1, DataType::Float64, rate},
                .op = ReduceOp::Min,
                .sequence = tag_};
  schedule_.begin(agreement_);
  phase_ = Phase::Meeting;
}

Schedule::Progress LinkProbe::advance() {
  using Progress = Schedule::Progress;
  if (phase_ == Phase::Sending || phase_ == Phase::Answering) {
    if (!transport_.has_finished(transport_.posted())) return Progress::None;
    phase_ == Phase::Sending ? post_answers() : end_round();
    return Progress::Some;
  }
  if (const Progress progress = schedule_.advance(); progress != Progress::Ended) return progress;
  if (phase_ == Phase::Meeting) {
    post_blocks();
    return Progress::Some;
  }
  // It takes two slow measurements in a row to believe that the link has become slower.
  const double rate = *static_cast<const double*>(agreement_.buffer.data);
  link_.set_rate(std::max(rate, std::exchange(last_rate_, rate)));
  blocks_.reset();
  phase_ = Phase::Idle;
  return Progress::Some;
}

void LinkProbe::post_blocks() {
  phase_ = Phase::Sending;
  round_time_ = {};
  std::span block(blocks_.get(), block_bytes_);
  const std::span own = block;
  for (const int source : sources_) {
    block = {block.data() + block.size(), block_bytes_of(link_.hosts(), source)};
    in_messages(block, kEagerBetweenHosts,
                [&](auto message) { transport_.receive(source, tag_, message, nullptr); });
  }
  in_messages(own, kEagerBetweenHosts,
              [&](auto message) { transport_.send(target_, tag_, message); });
}

void LinkProbe::post_answers() {
  phase_ = Phase::Answering;
  transport_.receive(target_, tag_, {}, nullptr);
  for (const int source : sources_) transport_.send(source, tag_, {});
}

void LinkProbe::end_round() {
  const std::size_t of_host =
      block_bytes_ * link_.hosts().neighbours(link_.members().rank()).size();
  const double rate = static_cast<double>(of_host) / round_time_.waited().count();
  if (round_ > 0) best_rate_ = std::max(best_rate_, rate);
  if (++round_ < kProbeRounds) return post_blocks();
  *static_cast<double*>(agreement_.buffer.data) = best_rate_;
  schedule_.begin(agreement_);
  phase_ = Phase::Agreeing;
}

std::array<std::shared_ptr<void>, 2> LinkProbe::abandon() {
  phase_ = Phase::Idle;
  // A collective as small as the agreement sends only from the schedule's scratch memory.
  return {schedule_.abandon()[0], std::move(blocks_)};
}

}  // namespace allstep::detail::messages
