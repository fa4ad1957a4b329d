#include "tests/standin/streams.h"

#include <algorithm>
#include <chrono>

namespace allstep::standin {
namespace {

bool has_ended(const std::shared_future<void>& collective) {
  return collective.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void merge_into(Moment& moment, const Moment& other) {
  moment.clock.merge(other.clock);
  moment.collectives.insert(moment.collectives.end(), other.collectives.begin(),
                            other.collectives.end());
  std::erase_if(moment.collectives, has_ended);
}

}  // namespace

std::uint64_t Clock::operator[](int stream) const {
  return stream < std::ssize(ticks_) ? ticks_[stream] : 0;
}

void Clock::tick(int stream) {
  if (stream >= std::ssize(ticks_)) ticks_.resize(stream + 1);
  ++ticks_[stream];
}

void Clock::merge(const Clock& other) {
  const std::size_t count = other.ticks_.size();
  if (count > ticks_.size()) ticks_.resize(count);
  // This runs at each launch and is built without optimisation, hence the plain pointers.
  std::uint64_t* const own = ticks_.data();
  const std::uint64_t* const others = other.ticks_.data();
  for (std::size_t stream = 0; stream < count; ++stream) {
    if (others[stream] > own[stream]) own[stream] = others[stream];
  }
}

bool Clock::covers(const Clock& other) const {
  for (int stream = 0; stream < std::ssize(other.ticks_); ++stream) {
    if ((*this)[stream] < other[stream]) return false;
  }
  return true;
}

bool Moment::has_passed() const { return std::ranges::all_of(collectives, has_ended); }

void Moment::await() const {
  for (const auto& collective : collectives) collective.wait();
}

int Streams::from_pool() {
  const std::lock_guard lock(mutex_);
  return 1 + handed_out_++ % kPooled;
}

int Streams::add() {
  const std::lock_guard lock(mutex_);
  streams_.emplace_back();
  return static_cast<int>(streams_.size()) - 1;
}

Moment Streams::launch(int stream) {
  const std::lock_guard lock(mutex_);
  Moment& moment = streams_.at(stream);
  moment.clock.merge(host_);
  moment.clock.tick(stream);
  std::erase_if(moment.collectives, has_ended);
  return moment;
}

Moment Streams::now(int stream) {
  const std::lock_guard lock(mutex_);
  return streams_.at(stream);
}

Moment Streams::now() {
  const std::lock_guard lock(mutex_);
  Moment all;
  for (const Moment& stream : streams_) merge_into(all, stream);
  return all;
}

void Streams::make_wait(int stream, const Moment& moment) {
  const std::lock_guard lock(mutex_);
  merge_into(streams_.at(stream), moment);
}

Clock Streams::host_has_seen(const Clock& clock) {
  const std::lock_guard lock(mutex_);
  host_.merge(clock);
  return host_;
}

}  // namespace allstep::standin
