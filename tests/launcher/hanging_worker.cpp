// A rank that needs no LibTorch, and does what its arguments say:
//   hanging_worker shm|tcp TIMEOUT ACTION...
// An action is barrier, hang, spin, block-signals, sleep=SECONDS or extend=SECONDS. With RANK: in
// front, only that rank does it. The ranks meet in the folder "store".

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <span>

#include "collectives/messages/tcp.h"
#include "collectives/shm/communicator.h"
#include "collectives/stacks/reporter.h"
#include "common/host.h"
#include "common/text.h"
#include "tests/collectives/folder_store.h"

namespace {

using namespace allstep::detail;

// They are not exported, and pause() would return if a look at the stack woke it.
[[gnu::noinline]] void wait_for_a_file_server() {
  pause();
  std::cout << "woken\n" << std::flush;
}

[[gnu::noinline]] void search_for_ever() {
  for (std::atomic<unsigned> turns = 0;;) ++turns;
}

void act(Communicator& group, const Words& action) {
  if (action[0] == "barrier") {
    group.barrier()->wait();
  } else if (action[0] == "hang") {
    wait_for_a_file_server();
  } else if (action[0] == "spin") {
    search_for_ever();
  } else if (action[0] == "block-signals") {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
  } else if (action[0] == "extend") {
    stacks::expect_long_work(Seconds(std::stod(action.at(1))));
    group.extend_timeout(Seconds(std::stod(action.at(1))));
  } else {
    std::this_thread::sleep_for(Seconds(std::stod(action.at(1))));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const Words words(argv + 1, argv + argc);
  const int rank = std::stoi(environment_variable("RANK").value());
  const int size = std::stoi(environment_variable("WORLD_SIZE").value());
  allstep::test::FolderStore store("store");
  // The short timeout is not for a busy machine's start.
  store.set(concat("ready", rank), "");
  for (int peer = 0; peer < size; ++peer) store.get(concat("ready", peer), peer);
  const Seconds timeout(std::stod(words.at(1)));
  const auto group = words[0] == "shm"
                         ? connect_shm(store, rank, size, {.timeout = timeout})
                         : messages::connect_tcp(store, rank, size, {.timeout = timeout});
  stacks::watch_progress(rank, size, timeout);
  std::cout << "ready " << getpid() << '\n' << std::flush;
  for (const std::string& word : std::span(words).subspan(2)) {
    const Words parts = split(word, ":");
    if (parts.size() == 1 || std::stoi(parts[0]) == rank) act(*group, split(parts.back(), "="));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
