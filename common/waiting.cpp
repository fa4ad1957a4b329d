#include "common/waiting.h"

#include <algorithm>
#include <cmath>

#include "common/duration_text.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

/// The least fraction of the time that the summary gives advice on.
constexpr double kNotable = 0.08;

std::string percent_text(double part) { return concat(std::round(1000 * part) / 10, "%"); }

std::string remedy_for_loading(const Waiting::Remedies& remedies) {
  return concat("raise ", remedies.more_loaders, ", or move the data to a faster disk.");
}

std::string remedy_for_slow_rank(const Waiting& job, const Waiting::Rank& slowest, double lag,
                                 const Waiting::Remedies& remedies) {
  double loading_elsewhere = 0;
  for (const Waiting::Rank& rank : job.ranks) {
    if (&rank != &slowest) loading_elsewhere += rank.loading;
  }
  loading_elsewhere /= static_cast<double>(job.ranks.size() - 1);
  if (slowest.loading - loading_elsewhere > lag / 2) {
    return concat("It spent ", percent_text(slowest.loading / job.seconds),
                  " waiting for its data: ", remedy_for_loading(remedies));
  }
  if (!job.balanced) return concat(remedies.turn_balance_on, " to give it fewer samples.");
  return concat("In the end ", remedies.balance, " gave it ", percent_text(slowest.share),
                " of each batch. Look for other work on its machine.");
}

std::string remedy_for_all_ranks(const Waiting& job, const Waiting::Remedies& remedies) {
  if (job.more_ranks_than_cores) return "There are more ranks than cores: use fewer.";
  if (job.one_host)
    return concat("Raise ", remedies.batch_size, ", or stop other work on this machine.");
  const std::string hide =
      concat("Raise ", remedies.batch_size, " to hide the network behind backward");
  // As under autocast, where the bits that a narrow wire would drop are zeros already.
  if (job.compressed_bytes < job.bytes / 2) return hide + '.';
  return concat(hide, ", or set ", remedies.narrow_wire, " to halve the bytes.");
}

std::string traffic_text(const Waiting& job) {
  if (job.bytes == 0) return {};
  const auto millions = [](double number) { return std::llround(number / 1e6); };
  std::string text = concat("\nbetween hosts: ", millions(job.bytes), " MB, sent as ",
                            percent_text(job.compressed_bytes / job.bytes), " of that");
  if (job.link_rate > 0) text += concat("; slowest link: ", millions(8 * job.link_rate), " Mbit/s");
  return text;
}

std::string advice_on_loading(const Waiting& job, const Waiting::Remedies& remedies) {
  const double least = std::ranges::min(job.ranks, {}, &Waiting::Rank::loading).loading;
  if (least < kNotable * job.seconds) return {};
  return concat("\nEvery rank spent at least ", percent_text(least / job.seconds),
                " waiting for its data: ", remedy_for_loading(remedies));
}

}  // namespace

std::string Waiting::loading_text() const {
  const Rank& most = *std::ranges::max_element(ranks, {}, &Rank::loading);
  return concat(duration_text(seconds),
                " in all; longest wait for data: ", duration_text(most.loading), " (",
                percent_text(most.loading / seconds), ") on rank ", most.id);
}

std::string Waiting::text(const Remedies& remedies) const {
  if (ranks.size() == 1)
    return "exposed to communication: none" + advice_on_loading(*this, remedies);
  // The ranks move in step, so the one that waits least is the one that the others wait for.
  const Rank& slowest = *std::ranges::min_element(ranks, {}, &Rank::waited);
  double sum = 0;
  for (const Rank& rank : ranks) sum += rank.waited;
  const auto count = static_cast<double>(ranks.size());
  const double lag = (sum - slowest.waited) / (count - 1) - slowest.waited;
  const auto percent = [&](double time) { return percent_text(time / seconds); };

  std::string text = concat("exposed to communication: ", duration_text(sum / count), " (",
                            percent(sum / count), "); slowest: rank ", slowest.id,
                            ", which waited ", percent(slowest.waited), traffic_text(*this));
  if (lag >= kNotable * seconds && !more_ranks_than_cores) {
    text += concat("\nRank ", slowest.id, " kept the others waiting for ", percent(lag),
                   " of the time. ", remedy_for_slow_rank(*this, slowest, lag, remedies));
  }
  if ((more_ranks_than_cores ? sum / count : slowest.waited) >= kNotable * seconds) {
    text += concat("\nAll ranks waited at least ", percent(slowest.waited),
                   " of the time, for the exchange or for each other in turn. ",
                   remedy_for_all_ranks(*this, remedies));
  }
  return text + advice_on_loading(*this, remedies);
}

}  // namespace allstep::detail
