#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace allstep::trainer {

/// How far a job has got.
struct Status {
  std::int64_t epoch = 0;
  std::int64_t epochs = 0;
  std::int64_t step = 0;
  std::int64_t steps = 0;
  std::optional<double> loss;
  double samples_per_second = 0;
  double seconds_left = 0;

  /// With `columns`, the line has a bar and fits a terminal that wide.
  std::string text(std::optional<int> columns) const;
};

/// What the user sees: on a terminal a live line below the messages, elsewhere plain lines.
class Console {
 public:
  /// A console that does not speak prints nothing, so that all ranks can run the same code.
  explicit Console(bool speaks);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void set_speaking(bool speaks) { speaks_ = speaks; }
  void say(const std::string& line);
  void warn(const std::string& line);

  /// Whether it is time to call show() again.
  bool wants_status() const { return speaks_ && std::chrono::steady_clock::now() >= next_status_; }
  void show(const Status& status);

 private:
  void erase_status();

  bool speaks_;
  bool terminal_;
  bool status_shown_ = false;
  std::chrono::steady_clock::time_point next_status_;
};

}  // namespace allstep::trainer
