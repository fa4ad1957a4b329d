#include "runtime/nn/norm_meetings.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

/// A meeting takes each field's maximum, so a rank with nothing to say leaves the lowest value.
struct MeetingField {
  enum : std::uint8_t {
    Number,
    Idle,
    WillReturn,
    Digest,
    NegatedDigest,
    Layer,
    BackwardOf,
    Channels,
    Type,
    OnCpu,
    UpdatesRunning,
    Momentum,
    Eps,
    Shards,
    Count
  };
};

constexpr std::int64_t kUnsaid = std::numeric_limits<std::int64_t>::min();

void write_request(const NormRequest& request, const Call& call, std::vector<std::int64_t>& said) {
  using Field = MeetingField;
  const std::uint64_t kind = mix(request.channels, static_cast<std::uint64_t>(request.type));
  said[Field::Digest] =
      static_cast<std::int64_t>(stable_hash(call.label, mix(kind, request.backward_of)) >> 1);
  said[Field::NegatedDigest] = -said[Field::Digest];
  said[Field::Layer] = request.layer;
  said[Field::BackwardOf] = request.backward_of;
  said[Field::Channels] = request.channels;
  said[Field::Type] = static_cast<std::int64_t>(request.type);
  said[Field::OnCpu] = request.on_cpu ? 1 : 0;
  said[Field::UpdatesRunning] = request.updates_running ? 1 : 0;
  if (request.momentum) said[Field::Momentum] = std::bit_cast<std::int64_t>(*request.momentum);
  said[Field::Eps] = std::bit_cast<std::int64_t>(request.eps);
}

NormRequest read_request(const std::vector<std::int64_t>& said) {
  using Field = MeetingField;
  return {.layer = said[Field::Layer],
          .backward_of = said[Field::BackwardOf],
          .channels = said[Field::Channels],
          .type = static_cast<at::ScalarType>(said[Field::Type]),
          .on_cpu = said[Field::OnCpu] != 0,
          .updates_running = said[Field::UpdatesRunning] != 0,
          .momentum = said[Field::Momentum] == kUnsaid
                          ? std::nullopt
                          : std::optional(std::bit_cast<double>(said[Field::Momentum])),
          .eps = std::bit_cast<double>(said[Field::Eps])};
}

}  // namespace

std::int64_t id_of_layer(const std::string& name) {
  return static_cast<std::int64_t>(stable_hash(name, 0) >> 1);
}

NormMeetings& NormMeetings::of(const Group& group) {
  return group.state().attachments.get<NormMeetings>();
}

NormMeetings::Outcome NormMeetings::request(const Group& group, const NormRequest& request,
                                            bool has_rows, const Call& call) {
  if (!are_held) return {.request = request, .number = ++held_};
  const Outcome outcome = meet(group, &request, /*will_return=*/true, call);
  if (has_rows && request.backward_of == 0) {
    constexpr std::size_t kMost = 4096;
    with_rows_.push_back(outcome.number);
    if (with_rows_.size() > kMost) with_rows_.pop_front();
  }
  return outcome;
}

NormMeetings::Outcome NormMeetings::attend_idle(const Group& group, bool will_return,
                                                const Call& call) {
  return meet(group, nullptr, will_return, call);
}

bool NormMeetings::gave_rows_to(std::int64_t number) const {
  return std::ranges::binary_search(with_rows_, number);
}

std::vector<std::int64_t> NormMeetings::exchange(const Group& group, std::vector<std::int64_t> said,
                                                 const Call& call) const {
  Call meeting = call.as(serve_shards ? "a model after fully_shard(), or its step"
                                      : "a model with BatchNorm in training mode, or its step");
  meeting.in_model = false;
  const std::int64_t own = said[MeetingField::Shards];
  while (true) {
    std::vector<std::int64_t> highest = group.state().reduce(said, ReduceOp::Max, meeting);
    if (highest[MeetingField::Shards] == own) return highest;
    serve_shards(highest[MeetingField::Shards]);
  }
}

void NormMeetings::request_shards(const Group& group, std::int64_t request, const Call& call) {
  constexpr const char* kAdvice =
      "\nA model after fully_shard() needs all ranks to run it. A rank without samples takes part "
      "through the replica's skip(), forward_backward() or evaluate().";
  std::vector<std::int64_t> said(MeetingField::Count, kUnsaid);
  said[MeetingField::Shards] = request;
  try {
    exchange(group, std::move(said), call);
  } catch (const MismatchError& error) {
    throw MismatchError(concat(error.what(), kAdvice), error.calls());
  }
}

NormMeetings::Outcome NormMeetings::meet(const Group& group, const NormRequest* request,
                                         bool will_return, const Call& call) {
  using Field = MeetingField;
  std::vector<std::int64_t> said(Field::Count, kUnsaid);
  said[Field::Number] = held_ + 1;  // A rank that has joined later takes the others' count.
  said[Field::Idle] = request == nullptr ? 1 : 0;
  said[Field::WillReturn] = will_return ? 1 : 0;
  if (request != nullptr) write_request(*request, call, said);
  said = exchange(group, std::move(said), call);

  held_ = said[Field::Number];
  Outcome outcome{.number = held_,
                  .any_idle = said[Field::Idle] != 0,
                  .any_will_return = said[Field::WillReturn] != 0};
  if (said[Field::Digest] == kUnsaid) return outcome;
  if (said[Field::Digest] != -said[Field::NegatedDigest]) {
    // The communicator makes a table of the ranks' labels.
    group.state().reduce<std::uint8_t>(
        {0}, ReduceOp::Max,
        request == nullptr
            ? call.as("no layer")
            : call.as(concat(
                  call.label, ", ", request->channels, " x ", request->type,
                  request->backward_of == 0 ? "" : concat(", pass ", request->backward_of))));
    throw Error(concat("the ranks are in different BatchNorm layers at ", call.place()));
  }
  outcome.request = read_request(said);
  return outcome;
}

}  // namespace allstep::detail
