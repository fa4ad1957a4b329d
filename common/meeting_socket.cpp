#include "common/meeting_socket.h"

#include <fstream>
#include <set>

#include "common/host.h"

namespace allstep::detail::net {
namespace {

/// This file has a line for each socket of the network namespace, which ends in the socket's name.
constexpr const char* kSocketList = "/proc/net/unix";

}  // namespace

std::string unguessable_name(const std::string& name) {
  return std::ifstream(kSocketList) ? name + '.' + random_token() : name;
}

Socket connect_by_stem(const std::string& name, Seconds limit, const std::string& except) {
  std::set<std::string> candidates{name};
  std::ifstream list(kSocketList);
  for (std::string word; list >> word;) {
    if (word.starts_with(name + '.')) candidates.insert(word);
  }
  candidates.erase(except);
  for (const std::string& candidate : candidates) {
    if (Socket socket = Socket::connect(candidate, 0, limit); socket.open()) return socket;
  }
  return {};
}

}  // namespace allstep::detail::net
