#include "collectives/shm/queue.h"

#include <algorithm>

namespace allstep::detail::shm {
namespace {

constexpr std::chrono::milliseconds kTick{50};
constexpr std::size_t kWorthOverlapping = std::size_t{256} << 10;

}  // namespace

struct Queue::Job : Work {
  Job(Queue& queue, Collective collective, Residence residence)
      : queue(queue), collective(std::move(collective)), residence(std::move(residence)) {}

  void wait() override { queue.wait_for(*this); }

  Queue& queue;
  Collective collective;
  Residence residence;
  bool ended = false;
  std::exception_ptr failure;
};

Queue::Queue(const Communicator& owner, Rounds& rounds, bool spare_core)
    : rounds_(rounds),
      algorithms_(rounds),
      spare_core_(spare_core),
      check_interrupt_([&owner] { owner.check_interrupt(); }),
      check_closing_([this] {
        if (closing_) throw Error("the group was closed");
      }),
      progress_([this] { make_progress(); }) {}

Queue::~Queue() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_to_do_.notify_one();
  progress_.join();
}

WorkPtr Queue::push(Collective collective, Residence residence) {
  auto job = std::make_shared<Job>(*this, std::move(collective), std::move(residence));
  const std::lock_guard lock(mutex_);
  jobs_.push_back(job);
  if (spare_core_ && job->collective.buffer.bytes() >= kWorthOverlapping) {
    overlap_until_ = job->collective.sequence;
    work_to_do_.notify_one();
  }
  return job;
}

void Queue::wait_for(const Job& job) {
  std::unique_lock lock(mutex_);
  while (!job.ended) {
    if (!running_) {
      run_first(lock, /*in_background=*/false);
    } else if (job_ended_.wait_for(lock, kTick) == std::cv_status::timeout) {
      lock.unlock();
      check_interrupt_();
      lock.lock();
    }
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void Queue::run_first(std::unique_lock<std::mutex>& lock, bool in_background) {
  const std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  running_ = true;
  std::exception_ptr failure = failure_;
  lock.unlock();
  try {
    const Waiter waiter{job->collective, !in_background || spare_core_,
                        in_background ? check_closing_ : check_interrupt_};
    if (!failure) algorithms_.run(waiter, job->residence);
  } catch (const PeerError& error) {
    rounds_.blame(error.rank());
    failure = std::current_exception();
  } catch (...) {
    failure = std::current_exception();
  }
  job->collective.buffer.owner.reset();
  job->residence = {};
  lock.lock();
  job->failure = failure_ = failure;
  job->ended = true;
  running_ = false;
  job_ended_.notify_all();
  if (!in_background && overlap_until_ > job->collective.sequence) work_to_do_.notify_one();
}

void Queue::make_progress() {
  std::unique_lock lock(mutex_);
  std::uint64_t last_seen = 0;
  std::uint64_t overdue_until = 0;
  while (!closing_) {
    if (!running_ && !jobs_.empty() &&
        jobs_.front()->collective.sequence <= std::max(overlap_until_, overdue_until)) {
      run_first(lock, /*in_background=*/true);
    } else if (work_to_do_.wait_for(lock, kTick) == std::cv_status::timeout) {
      overdue_until = last_seen;
      if (!jobs_.empty()) last_seen = jobs_.back()->collective.sequence;
    }
  }
}

}  // namespace allstep::detail::shm
