#include "common/duration_text.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "common/text.h"

namespace allstep::detail {

std::string duration_text(double seconds) {
  if (seconds < 59.95) return concat(std::fixed, std::setprecision(1), seconds, " s");
  const auto two_digits = [](long long part) { return concat(part < 10 ? ":0" : ":", part); };
  const long long whole = std::llround(std::min(seconds, 1e12));
  if (whole < 3600) return concat(whole / 60, two_digits(whole % 60));
  return concat(whole / 3600, two_digits(whole / 60 % 60), two_digits(whole % 60));
}

}  // namespace allstep::detail
