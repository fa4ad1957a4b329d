#include "launcher/logs/writer.h"

#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <mutex>

#include "launcher/process/posix.h"

namespace allstep::launcher {

struct Writer::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::string waiting;
  bool closed = false;
  std::atomic<std::size_t> backlog = 0;
  std::atomic<int> error = 0;
  FileDescriptor progress{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};

  void drain_into(int descriptor) {
    for (std::string batch;; batch.clear()) {
      {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return closed || !waiting.empty(); });
        if (closed) return;
        batch.swap(waiting);
      }
      if (error == 0 && !write_all(descriptor, batch)) error = errno;
      backlog -= batch.size();
      eventfd_write(progress.get(), 1);
    }
  }
};

Writer::~Writer() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closed = true;
  }
  queue_->changed.notify_one();
  if (backlog() == 0) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void Writer::write(std::string_view bytes) {
  if (bytes.empty() || error() != 0) return;
  if (!queue_) {
    queue_ = std::make_shared<Queue>();
    if (!queue_->progress) throw_errno("create an event");
    thread_ = std::thread(&Queue::drain_into, queue_, descriptor_);
  }
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->waiting += bytes;
    queue_->backlog += bytes.size();
  }
  queue_->changed.notify_one();
}

std::size_t Writer::backlog() const { return queue_ ? queue_->backlog.load() : 0; }

int Writer::error() const { return queue_ ? queue_->error.load() : 0; }

void Writer::watch(Poller& poller) const {
  if (!queue_) return;
  eventfd_t ignored = 0;
  eventfd_read(queue_->progress.get(), &ignored);
  poller.watch(queue_->progress.get());
}

}  // namespace allstep::launcher
