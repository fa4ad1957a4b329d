// What an allstep worker does with its launcher, for shell scripts:
//   worker_tool blame RANK died|timed-out | recovered | news | timeout SECONDS | store

#include <iostream>

#include "common/status_channel.h"
#include "common/text.h"
#include "common/timeout_report.h"
#include "common/worker_variables.h"

int main(int argc, char** argv) try {
  using namespace allstep::detail;
  const Words words(argv + 1, argv + argc);
  const StatusChannel channel;
  if (words.at(0) == "blame") {
    channel.blame(std::stoi(words.at(1)),
                  words.at(2) == "died" ? BlameReason::Died : BlameReason::TimedOut);
  } else if (words[0] == "recovered") {
    channel.recovered();
  } else if (words[0] == "news") {
    channel.send({"from-a-later-release", {{"rank", "0"}, {"reason", "timed-out"}}});
  } else if (words[0] == "timeout") {
    report_timeout(Seconds(std::stod(words.at(1))));
  } else {
    const auto store = launcher_store();
    std::cout << (store ? net::name_endpoint(store->host, store->port.value_or(0)) : "none")
              << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
