// Feeds bytes to the launchers' message parser, and what it accepts to a coordinator. launcher_test
// calls it with seeded mutations; CONTRIBUTING.md has the command for libFuzzer.

#include <cstdint>
#include <cstdlib>

#include "launcher/job/coordinator.h"
#include "launcher/process/posix.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {
namespace {

std::vector<Message> parse(std::string_view bytes) {
  std::vector<Message> messages;
  try {
    for (std::string_view before = bytes; auto message = decode(bytes); before = bytes) {
      // A message has one spelling, so the parser can have skipped or invented nothing.
      if (encode(*message) != before.substr(0, before.size() - bytes.size())) std::abort();
      messages.push_back(std::move(*message));
    }
  } catch (const Error&) {
    return messages;
  }
  return messages;
}

void coordinate(const std::vector<Message>& messages, int min_ranks) {
  const JobSpec job{.rendezvous = {.min_nodes = 1, .max_nodes = 3, .last_call = {}},
                    .max_restarts = 2,
                    .min_ranks = min_ranks};
  Coordinator coordinator(job, 29500, Time());
  coordinator.admit(kOwnNode, {.identity = "own", .max_nodes = 3});
  NodeId sender = kOwnNode;
  NodeId last = kOwnNode;
  for (const Message& message : messages) {
    if (const auto* join = std::get_if<Join>(&message)) {
      coordinator.admit(++last, *join);
    } else if (std::holds_alternative<Heartbeat>(message)) {
      sender = (sender + 1) % (last + 1);
    } else if (std::holds_alternative<Note>(message) && sender != kOwnNode) {
      coordinator.lose(sender, "gone");
    } else {
      coordinator.receive(sender, message);
    }
    coordinator.decide(Time());
    // Whatever one node sends, the others must be able to read what follows from it.
    for (const auto& [node, answer] : coordinator.take_outbox()) {
      if (parse(encode(answer)).size() != 1) std::abort();
    }
  }
}

}  // namespace
}  // namespace allstep::launcher

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace allstep::launcher;
  const std::vector<Message> messages = parse({reinterpret_cast<const char*>(data), size});
  for (const int min_ranks : {0, 1}) coordinate(messages, min_ranks);
  return 0;
}
