#include "trainer/loop/stopwatch.h"

#include <allstep/gather.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "trainer/report/text.h"

namespace allstep::trainer {

void Stopwatch::start() {
  started_ = Clock::now();
  if (total_.steps == 0) first_start_ = started_;
  waited_before_ = group_.time_waited();
}

void Stopwatch::stop(std::int64_t samples) {
  ++total_.steps;
  total_.samples += samples;
  total_.seconds += Seconds(Clock::now() - started_).count();
  total_.waited += (group_.time_waited() - waited_before_).count();
}

double Stopwatch::lap_samples_per_second() {
  const Totals before = std::exchange(at_lap_, total_);
  return static_cast<double>(total_.samples - before.samples) / (total_.seconds - before.seconds);
}

double Stopwatch::seconds_for(std::int64_t steps) const {
  return Seconds((Clock::now() - first_start_) / total_.steps).count() * static_cast<double>(steps);
}

std::string Stopwatch::summary() const {
  if (total_.steps == 0) return "";
  std::string text = concat(counted(total_.steps, "step"), " in ", duration_text(total_.seconds),
                            ": ", rate_text(samples_per_second()), " samples/s");
  if (group_.size() == 1) return text;
  std::vector<double> waits;
  for (const Value& wait : gather_each(group_, total_.waited)) waits.push_back(wait.as<double>());
  // The ranks move in step, so the one that waits least is the one that the others wait for.
  const auto slowest = std::ranges::min_element(waits);
  const double mean = std::reduce(waits.begin(), waits.end()) / group_.size();
  const auto percent = [&](double seconds) {
    return concat(std::round(1000 * seconds / total_.seconds) / 10, "%");
  };
  return concat(text, "\nexposed to communication: ", duration_text(mean), " (", percent(mean),
                "); slowest: rank ", slowest - waits.begin(), ", which waited ", percent(*slowest));
}

}  // namespace allstep::trainer
