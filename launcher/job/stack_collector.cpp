#include "launcher/job/stack_collector.h"

#include <algorithm>
#include <system_error>

#include "common/host.h"
#include "common/stack_protocol.h"
#include "common/stack_report.h"
#include "common/wire.h"
#include "launcher/process/process.h"

namespace allstep::launcher {
namespace {

/// A stack that is younger than this is not shown again before a kill.
constexpr Duration kStackIsFresh = std::chrono::seconds(3);

}  // namespace

bool StackCollector::Process::is_stopped() const {
  const auto info = inspect(pid);
  return info && info->stopped;
}

void StackCollector::Process::read() {
  socket.pump(/*reads=*/4);
  for (std::string& inbox = socket.inbox(); !inbox.empty();) {
    wire::Reader reader(inbox);
    if (rank < 0) {
      const int said_rank = reader.number<int>();
      pid = reader.number<int>();
      if (reader.ok()) rank = said_rank;
    } else if (std::string text = reader.text(); reader.ok()) {
      stacks = std::move(text);
      answers_owed = std::max(answers_owed - 1, 0);
    }
    if (!reader.ok()) break;
    inbox = std::string(reader.rest());
  }
  if (socket.inbox().size() > 2 * kLongestStacks) socket.close();
}

StackCollector::StackCollector(Console& console)
    : console_(console), address_("@allstep-stacks-" + random_token()) {
  try {
    listener_ = net::Listener(net::abstract_address(address_.substr(1)));
  } catch (const std::system_error& error) {
    throw Error("cannot listen for the workers' stacks: " + error.code().message());
  }
}

std::string StackCollector::variable_for(int rank) const { return concat(rank, address_); }

void StackCollector::forget(int rank) {
  processes_.remove_if([&](const Process& process) { return process.rank == rank; });
  for (Request& request : requests_) std::erase(request.ranks, rank);
}

void StackCollector::accept_processes() {
  while (auto socket = listener_.accept())
    processes_.emplace_back(Process{std::move(*socket)}).read();
}

void StackCollector::ask(int request, const std::vector<int>& ranks) {
  accept_processes();
  open(request, ranks);
}

void StackCollector::ask_before_kill(std::vector<int> ranks) {
  // An open request may be about these ranks. The caller waits for it, and asks again.
  if (is_busy()) return;
  accept_processes();
  std::erase_if(ranks, [&](int rank) {
    const auto can_answer = [&](const Process& process) {
      return process.rank == rank && !process.is_stopped();
    };
    const auto answered = answered_at_.find(rank);
    return (answered != answered_at_.end() && Clock::now() < answered->second + kStackIsFresh) ||
           std::ranges::none_of(processes_, can_answer);
  });
  open(std::nullopt, ranks);
}

void StackCollector::open(std::optional<int> number, const std::vector<int>& ranks) {
  if (ranks.empty()) return;
  requests_.push_back({number, ranks, Clock::now() + kWaitForWorkers});
  for (Process& process : processes_) {
    if (std::ranges::count(ranks, process.rank) == 0) continue;
    process.socket.send("?");
    ++process.answers_owed;
  }
}

void StackCollector::watch(Poller& poller) const {
  poller.watch(listener_.interest());
  for (const Process& process : processes_) poller.watch(process.socket.interest());
  for (const Request& request : requests_)
    poller.wake_at(is_answered(request) ? Time() : request.due);
}

bool StackCollector::is_answered(const Request& request) const {
  return std::ranges::none_of(processes_, [&](const Process& process) {
    return process.answers_owed > 0 && std::ranges::count(request.ranks, process.rank) > 0 &&
           !process.is_stopped();
  });
}

std::string StackCollector::stacks_of(int rank) const {
  std::string text;
  for (const Process& process : processes_) {
    if (process.rank != rank) continue;
    text += process.answers_owed == 0 ? process.stacks
            : process.is_stopped()    ? no_stack("it has been stopped by a signal")
                                      : no_stack("it does not answer");
  }
  if (text.empty()) return no_stack("it has not imported allstep or begun to make a group");
  return text.substr(0, kLongestStacks);
}

std::vector<Message> StackCollector::advance(const Poller& poller) {
  if (poller.ready(listener_.interest().fd)) accept_processes();
  for (Process& process : processes_) {
    if (poller.ready(process.socket.interest().fd)) process.read();
  }
  processes_.remove_if([](const Process& process) { return !process.socket.open(); });

  std::vector<Message> news;
  const Time now = Clock::now();
  requests_.remove_if([&](const Request& request) {
    if (now < request.due && !is_answered(request)) return false;
    std::map<int, std::string> before_kill;
    for (const int rank : request.ranks) {
      answered_at_[rank] = now;
      if (request.number) {
        news.emplace_back(Stack{*request.number, rank, stacks_of(rank)});
      } else {
        before_kill[rank] = stacks_of(rank);
      }
    }
    for (const std::string& text :
         merge_stacks("the stacks of the ranks to be killed", before_kill))
      console_.say(text);
    return true;
  });
  return news;
}

}  // namespace allstep::launcher
