#pragma once

#include <string>
#include <string_view>

namespace allstep::launcher {

/// Merges the output of many sources into whole lines. Only the last line can be unfinished: a
/// progress bar or a prompt, which gives way when another source has something to say.
class Screen {
 public:
  /// A source's line in the making.
  struct Line {
    std::string prefix;
    /// Has no line feed. A carriage return starts a new frame of a progress bar.
    std::string text;
    /// How much of the text is on the screen, if this is the screen's unfinished line.
    std::size_t shown = 0;
  };

  explicit Screen(bool terminal) : terminal_(terminal) {}

  bool terminal() const { return terminal_; }
  bool has_unfinished_line() const { return unfinished_ != nullptr; }

  /// Shows the line, ends it and empties it.
  void finish(Line& line);
  /// Shows what there is of the line, and keeps its last frame to draw it again.
  void preview(Line& line);
  /// Shows the line for good, but without an ending unless another source needs one. Empties it.
  void release(Line& line);

  /// Call it before a line that was released is destroyed.
  void forget(const Line& line);

  /// The bytes to write, since the last call.
  std::string take();

 private:
  void draw(Line& line);

  bool terminal_;
  /// Stands in for an unfinished line whose source has gone.
  Line forgotten_;
  const Line* unfinished_ = nullptr;
  /// Whether the unfinished line's source no longer has its text.
  bool released_ = false;
  bool at_line_start_ = true;
  std::string bytes_;
};

}  // namespace allstep::launcher
