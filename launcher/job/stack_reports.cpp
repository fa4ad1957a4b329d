#include "launcher/job/stack_reports.h"

#include <algorithm>

#include "common/stack_protocol.h"
#include "common/stack_report.h"
#include "launcher/job/stack_collector.h"

namespace allstep::launcher {
namespace {

constexpr Duration kWaitForNodes = StackCollector::kWaitForWorkers + std::chrono::seconds(2);

std::string heading_of(int occasion, Duration stall) {
  if (occasion == StacksWanted::Late) return "the stacks of the late ranks";
  if (occasion == StacksWanted::TimedOut) return "the stacks of the late ranks at the timeout";
  if (occasion == StacksWanted::Asked) return "the stacks of all ranks";
  return concat("warning: no rank has made progress for ", in_seconds(stall), " s");
}

}  // namespace

void StackReports::receive(NodeId node, const Message& message, int ranks, Time now) {
  ranks_ = ranks;
  if (const auto* wanted = std::get_if<StacksWanted>(&message)) {
    if (wanted->occasion == StacksWanted::TimedOut)
      timed_out_.insert(wanted->ranks.begin(), wanted->ranks.end());
    open(*wanted, now);
  } else if (const auto* stack = std::get_if<Stack>(&message)) {
    const auto report = std::ranges::find(reports_, stack->request, &Report::request);
    if (report != reports_.end() && report->asked.contains(stack->rank))
      report->stacks[stack->rank] = stack->text;
  } else if (const auto* stall = std::get_if<Stall>(&message)) {
    if (!ended_.contains(stall->rank)) progress_[stall->rank] = {node, stall->stalled_ms};
    if (stall->stalled_ms > 0) return;
    reported_stall_ms_ = 0;
    timed_out_.erase(stall->rank);
  } else if (const auto* exit = std::get_if<Exit>(&message)) {
    note_end(exit->rank);
  }
}

void StackReports::note_end(int rank) {
  ended_.insert(rank);
  progress_.erase(rank);
}

void StackReports::lose(NodeId node) {
  for (const auto& [rank, progress] : std::map(progress_)) {
    if (progress.node == node) note_end(rank);
  }
}

void StackReports::open(const StacksWanted& wanted, Time now) {
  Report report{.request = requests_ + 1,
                .occasion = wanted.occasion,
                .heading = heading_of(wanted.occasion, Duration(reported_stall_ms_)),
                .due = now + kWaitForNodes};
  report.asked.insert(wanted.ranks.begin(), wanted.ranks.end());
  for (int rank = 0; wanted.ranks.empty() && rank < ranks_; ++rank) report.asked.insert(rank);
  std::erase_if(report.asked, [&](int rank) {
    const auto has_it = [&](const Report& other) {
      return other.occasion == wanted.occasion && other.asked.contains(rank) &&
             (!other.is_shown || !wanted.ranks.empty());
    };
    return rank < 0 || rank >= ranks_ || ended_.contains(rank) ||
           std::ranges::any_of(reports_, has_it);
  });
  if (report.asked.empty()) return;
  StacksWanted order{.occasion = wanted.occasion, .request = ++requests_};
  if (!wanted.ranks.empty()) order.ranks.assign(report.asked.begin(), report.asked.end());
  outbox_.emplace_back(kAllNodes, std::move(order));
  reports_.push_back(std::move(report));
}

bool StackReports::is_complete(const Report& report) const {
  return std::ranges::all_of(report.asked, [&](int rank) {
    return report.stacks.contains(rank) || ended_.contains(rank);
  });
}

void StackReports::decide(Time now) {
  const auto stalled_ms = [](const auto& entry) { return entry.second.stalled_ms; };
  const auto is_new = [&](const auto& entry) { return !timed_out_.contains(entry.first); };
  if (reported_stall_ms_ <= 0 && std::ranges::any_of(progress_, is_new)) {
    reported_stall_ms_ = stalled_ms(*std::ranges::min_element(progress_, {}, stalled_ms));
    if (reported_stall_ms_ > 0) open({.occasion = StacksWanted::Stalled}, now);
  }
  for (Report& report : reports_) {
    if (!report.is_shown && (now >= report.due || is_complete(report))) show(report);
  }
  reports_.remove_if([&](const Report& report) { return now >= report.due; });
}

void StackReports::finish() {
  for (Report& report : reports_) {
    if (!report.is_shown) show(report);
  }
}

void StackReports::show(Report& report) {
  report.is_shown = true;
  for (const int rank : report.asked) {
    if (!ended_.contains(rank)) report.stacks.try_emplace(rank, no_stack("its node is silent"));
  }
  for (std::string& text : merge_stacks(report.heading, report.stacks))
    outbox_.emplace_back(kAllNodes, Note{std::move(text)});
}

}  // namespace allstep::launcher
