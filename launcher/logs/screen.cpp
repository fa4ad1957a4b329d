#include "launcher/logs/screen.h"

#include <algorithm>
#include <utility>

namespace allstep::launcher {

void Screen::draw(Line& line) {
  if (unfinished_ != &line) {
    if (unfinished_ != nullptr) bytes_ += terminal_ && !released_ ? "\r\x1b[K" : "\n";
    unfinished_ = &line;
    released_ = false;
    at_line_start_ = true;
    line.shown = 0;
  }
  for (auto rest = std::string_view(line.text).substr(line.shown); !rest.empty();) {
    const auto frame = rest.substr(0, std::min(rest.find('\r'), rest.size() - 1) + 1);
    if (at_line_start_ && frame != "\r") bytes_ += line.prefix;
    bytes_ += frame;
    at_line_start_ = frame.ends_with('\r');
    rest.remove_prefix(frame.size());
  }
  line.shown = line.text.size();
}

void Screen::finish(Line& line) {
  const bool blank = line.text.empty() && unfinished_ != &line;
  draw(line);
  if (blank) bytes_ += line.prefix;
  bytes_ += '\n';
  unfinished_ = nullptr;
  line.text.clear();
  line.shown = 0;
}

void Screen::preview(Line& line) {
  draw(line);
  const auto last_frame = line.text.rfind('\r', line.text.find_last_not_of('\r'));
  if (last_frame != std::string::npos) line.text.erase(0, last_frame);
  line.shown = line.text.size();
}

void Screen::release(Line& line) {
  if (line.text.empty()) return;
  draw(line);
  released_ = true;
  line.text.clear();
  line.shown = 0;
}

void Screen::forget(const Line& line) {
  if (unfinished_ == &line) unfinished_ = &forgotten_;
}

std::string Screen::take() { return std::exchange(bytes_, {}); }

}  // namespace allstep::launcher
