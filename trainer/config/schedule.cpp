#include "trainer/config/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace allstep::trainer {

Schedule::Schedule(const Config& config, std::int64_t steps_per_epoch)
    : config_(config),
      steps_per_epoch_(steps_per_epoch),
      steps_(config.train.max_steps.value_or(INT64_MAX)) {
  if (config.train.epochs) steps_ = std::min(steps_, *config.train.epochs * steps_per_epoch);
}

std::int64_t Schedule::epoch_of(std::int64_t done) const {
  return (done + steps_per_epoch_ - 1) / steps_per_epoch_;
}

double Schedule::learning_rate(std::int64_t done) const {
  const ScheduleConfig& schedule = config_.schedule;
  const double peak = config_.optimizer.lr;
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  const auto step = static_cast<double>(done);
  if (step < warmup) return peak * (step + 1) / warmup;
  if (schedule.name == "cosine") {
    const double part = (step - warmup) / std::max(static_cast<double>(steps_) - warmup, 1.0);
    return schedule.min_lr + (peak - schedule.min_lr) * (1 + std::cos(std::numbers::pi * part)) / 2;
  }
  if (schedule.name == "step") {
    const std::int64_t drops = done / steps_per_epoch_ / schedule.every_epochs;
    return peak * std::pow(schedule.gamma, drops);
  }
  return peak;
}

bool Schedule::logs(std::int64_t done) const {
  return done % config_.output.log_every == 0 || evaluates(done);
}

bool Schedule::evaluates(std::int64_t done) const {
  const std::int64_t interval = config_.eval.every_steps.value_or(steps_per_epoch_);
  return done > 0 && (done % interval == 0 || done >= steps_);
}

bool Schedule::saves(std::int64_t done) const {
  return done > 0 && done % config_.checkpoint.every_steps.value_or(steps_per_epoch_) == 0;
}

}  // namespace allstep::trainer
