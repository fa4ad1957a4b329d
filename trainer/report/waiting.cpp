#include "trainer/report/waiting.h"

#include <algorithm>
#include <cmath>

#include "trainer/report/text.h"

namespace allstep::trainer {
namespace {

/// The least fraction of the time that the summary gives advice on.
constexpr double kNotable = 0.08;

std::string percent_text(double part) { return concat(std::round(1000 * part) / 10, "%"); }

std::string remedy_for_slow_rank(const Waiting& job, const Waiting::Rank& slowest, double lag) {
  double loading_elsewhere = 0;
  for (const Waiting::Rank& rank : job.ranks) {
    if (&rank != &slowest) loading_elsewhere += rank.loading;
  }
  loading_elsewhere /= static_cast<double>(job.ranks.size() - 1);
  if (slowest.loading - loading_elsewhere > lag / 2) {
    return concat("It spent ", percent_text(slowest.loading / job.seconds),
                  " waiting for its data: raise data.threads, or move the data to a faster disk.");
  }
  if (!job.balanced) return "Set distributed.balance = true to give it fewer samples.";
  return concat("In the end distributed.balance gave it ", percent_text(slowest.share),
                " of each batch. Look for other work on its machine.");
}

const char* remedy_for_all_ranks(const Waiting& job) {
  if (job.more_ranks_than_cores) return "There are more ranks than cores: use fewer.";
  return job.one_host ? "Raise train.batch_size, or stop other work on this machine."
                      : "Raise train.batch_size to hide the network behind backward, or set "
                        "distributed.wire = \"bfloat16\" to halve the bytes.";
}

}  // namespace

std::string Waiting::text() const {
  // The ranks move in step, so the one that waits least is the one that the others wait for.
  const Rank& slowest = *std::ranges::min_element(ranks, {}, &Rank::waited);
  double sum = 0;
  for (const Rank& rank : ranks) sum += rank.waited;
  const auto count = static_cast<double>(ranks.size());
  const double lag = (sum - slowest.waited) / (count - 1) - slowest.waited;
  const auto percent = [&](double time) { return percent_text(time / seconds); };

  std::string text =
      concat("exposed to communication: ", duration_text(sum / count), " (", percent(sum / count),
             "); slowest: rank ", slowest.id, ", which waited ", percent(slowest.waited));
  if (lag >= kNotable * seconds && !more_ranks_than_cores) {
    text += concat("\nRank ", slowest.id, " kept the others waiting for ", percent(lag),
                   " of the time. ", remedy_for_slow_rank(*this, slowest, lag));
  }
  if ((more_ranks_than_cores ? sum / count : slowest.waited) >= kNotable * seconds) {
    text += concat("\nAll ranks waited at least ", percent(slowest.waited),
                   " of the time, for the exchange or for each other in turn. ",
                   remedy_for_all_ranks(*this));
  }
  return text;
}

}  // namespace allstep::trainer
