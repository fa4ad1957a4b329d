#include "collectives/store_gather.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <random>

#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail {

std::vector<std::string> exchange_values(Store& store, int rank, int size, const std::string& key,
                                         const std::string& value) {
  if (size == 1) return {value};
  std::string all;
  if (rank == 0) {
    all = wire::pack(value);
    for (int peer = 1; peer < size; ++peer) {
      wire::append(all, store.get(concat(kForRankZero, key, '/', peer), peer));
    }
    store.set(key, all);
  } else {
    store.set(concat(kForRankZero, key, '/', rank), value);
    all = store.get(key, 0);
  }
  wire::Reader reader(all);
  std::vector<std::string> values(size);
  for (std::string& each : values) each = reader.text();
  return values;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot.empty() ? host_name() : boot;
}

std::string host_identity() {
  std::error_code ignored;
  return concat(host_name(), ' ', machine_identity(), ' ',
                std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

std::string random_token() {
  std::random_device random;
  return concat(std::hex, random(), random(), random(), random());
}

}  // namespace allstep::detail
