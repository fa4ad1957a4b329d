#pragma once

#include <condition_variable>
#include <deque>
#include <optional>

#include "collectives/messages/link_probe.h"
#include "collectives/messages/schedule.h"
#include "collectives/monitor/monitor.h"

namespace allstep::detail::messages {

struct Options {
  Seconds timeout{600};
  /// What a step moves to one peer. A rank holds a few for each peer while it reduces.
  std::size_t piece_bytes = std::size_t{512} << 10;
  /// Which ranks count as being on one host. Empty: those that are.
  std::vector<std::string> hosts;
  /// All ranks give the same.
  Compression compression = Compression::Auto;
};

/// Collectives over a Transport. They run in order, driven by a thread that waits for one, or else
/// by the progress thread.
class MessageCommunicator : public Communicator {
 public:
  MessageCommunicator(std::string_view backend, std::unique_ptr<Monitor> monitor,
                      std::unique_ptr<Transport> transport, const Options& options);
  MessageCommunicator(const MessageCommunicator&) = delete;
  MessageCommunicator& operator=(const MessageCommunicator&) = delete;
  ~MessageCommunicator() override { close(); }

  std::string_view backend() const override { return backend_; }
  void extend_timeout(Seconds extra) override { monitor_->extend_deadline(extra); }
  Traffic traffic() const override { return link_.traffic(); }
  void throw_if_failed() override;
  void drain() override;
  Allocation allocate(std::size_t bytes, const Call& call) override;

 protected:
  /// Fails what is pending, and tells the peers that this rank has left.
  void close();
  /// Some peer may never be heard from again. Not called after close().
  virtual void note_lost_peer() {}

 private:
  using Clock = Monitor::Clock;
  using Progress = Schedule::Progress;
  struct MessageWork;

  WorkPtr start(Collective collective) override;
  void wait_for(const MessageWork& work);
  void make_progress();
  /// Takes the first collective as far as it goes without waiting, one step at most.
  Progress drive();
  Progress drive_alone();
  bool begin_next();
  Progress advance();
  void begin_follower();
  void end_current();
  void fail(const std::exception_ptr& failure);
  void fail_pending(const std::exception_ptr& failure);

  std::string_view backend_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Monitor> monitor_;
  Completions completions_;

  /// Taken before queue_mutex_, which start() must always find free soon.
  std::mutex drive_mutex_;
  Link link_;
  std::unique_ptr<Schedule> schedule_;
  std::unique_ptr<Schedule> follower_;  ///< For the second in the queue, while the first drains.
  bool follower_has_begun_ = false;
  LinkProbe probe_;
  std::shared_ptr<MessageWork> current_;
  std::optional<Monitor::Wait> wait_;
  Clock::time_point checked_;

  std::mutex queue_mutex_;
  std::condition_variable work_to_do_;
  std::deque<std::shared_ptr<MessageWork>> queue_;
  std::exception_ptr failure_;
  bool closing_ = false;

  std::atomic<int> waiters_ = 0;
  std::atomic<int> prompt_waits_ = 0;
  std::thread progress_;
};

}  // namespace allstep::detail::messages
