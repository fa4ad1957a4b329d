#include "trainer/loop/progress.h"

#include <array>
#include <cmath>
#include <utility>

namespace allstep::trainer {
namespace {

constexpr std::array kCounters{
    std::pair{"step", &Progress::step},
    std::pair{"evaluated_step", &Progress::evaluated_step},
    std::pair{"best_step", &Progress::best_step},
    std::pair{"evaluations_since_best", &Progress::evaluations_since_best},
    std::pair{"concluded_step", &Progress::concluded_step},
    std::pair{"metrics_bytes", &Progress::metrics_bytes},
};

}  // namespace

void Progress::add_loss(double mean, std::int64_t samples) {
  if (!std::isfinite(mean)) return;
  loss_sum += mean * static_cast<double>(samples);
  loss_samples += samples;
}

double Progress::take_loss() {
  return std::exchange(loss_sum, 0) / static_cast<double>(std::exchange(loss_samples, 0));
}

void Progress::add_score(double score) {
  evaluated_step = step;
  ++evaluations_since_best;
  if (!std::isfinite(score) || (best_step > 0 && score >= best_score)) return;
  best_step = step;
  best_score = score;
  evaluations_since_best = 0;
}

Value Progress::to_value() const {
  Dict fields{{"identity", Dict(identity.begin(), identity.end())},
              {"config", config},
              {"best_score", best_score},
              {"shares", shares},
              {"loss", Tuple{loss_sum, loss_samples}}};
  for (const auto& [name, counter] : kCounters) fields.emplace_back(name, this->*counter);
  if (log_due) fields.emplace_back("log_due", true);
  return fields;
}

Progress Progress::from_value(const Value& value) {
  Progress progress{.config = value["config"].as<std::string>(),
                    .best_score = value["best_score"].as<double>()};
  if (const Value* shares = value.find("shares")) progress.shares = *shares;
  if (const Value* loss = value.find("loss")) {
    progress.loss_sum = (*loss)[std::size_t{0}].as<double>();
    progress.loss_samples = (*loss)[1].as<std::int64_t>();
  }
  for (const auto& [key, text] : value["identity"].as<Dict>())
    progress.identity[key] = text.as<std::string>();
  for (const auto& [name, counter] : kCounters) progress.*counter = value[name].as<std::int64_t>();
  progress.log_due = value.find("log_due") != nullptr;
  return progress;
}

}  // namespace allstep::trainer
