#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/data/cursor_tracker.h"

namespace allstep::detail {

/// The cursor of one pass over the data. Whatever hands batches to the loop owns one of these, and
/// advances it for each batch as it leaves.
class EpochIterator {
 public:
  explicit EpochIterator(std::shared_ptr<CursorTracker> tracker);
  EpochIterator(const EpochIterator&) = delete;
  EpochIterator& operator=(const EpochIterator&) = delete;
  ~EpochIterator() { close(); }

  /// Starts on the tracker's next epoch, or on the rest of a resumed one. It is not the
  /// constructor's work, since torch's loader makes iterators that it never uses.
  Cursor begin();
  /// Starts at a cursor that the caller has chosen.
  void begin_at(const Cursor& cursor);

  /// The random numbers from which an order of the user's is drawn, in any encoding. They are saved
  /// with the cursor, and a pass that resumes finds them here.
  std::string random_state() const;
  void set_random_state(std::string state);

  /// These enclose the loop's wait for a batch, for the group's profiler.
  void begin_load();
  void end_load();

  /// The loop is handed the batch before `batch`.
  void advance_to(std::int64_t batch, bool at_end, std::optional<std::int64_t> checksum = {});
  /// The loop is handed all batches before `batch` at once, and will not ask for more.
  void take_all(std::int64_t batch);
  /// The loop has asked for a batch beyond the last.
  void end();
  /// The loop has let go of the iterator.
  void close();

  /// Whether later passes read later epochs, which they do not after a peek.
  bool has_used_up_epoch() const;

 private:
  void enter(const Cursor& cursor);
  void move_cursor(std::int64_t batch, bool at_end, std::optional<std::int64_t> checksum);
  void end_pass();
  void close_pass();
  void finish_resumed_rest();
  void announce(bool is_open);

  const std::shared_ptr<CursorTracker> tracker_;
  const CursorTracker::PassPointer pass_ = std::make_shared<CursorTracker::Pass>();
  std::optional<Profiler::LoadStart> load_start_;
  std::int64_t passes_begun_before_ = 0;  ///< When this iterator was made.
  bool announced_ = false;                ///< It counts in LoopActivity::open_passes.
};

}  // namespace allstep::detail
