#include "common/host.h"

#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "common/file.h"
#include "common/text.h"

namespace allstep::detail {

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string host_name() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) throw_errno("read the host name");
  return name.data();
}

std::string machine_identity() {
  const std::string boot(trim(try_read_file("/proc/sys/kernel/random/boot_id").value_or("")));
  return boot.empty() ? host_name() : boot;
}

std::string host_identity() {
  std::error_code ignored;
  return concat(host_name(), ' ', machine_identity(), ' ',
                std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0) throw_errno("draw random bytes");
  return bytes;
}

std::string random_token() { return to_hex(random_bytes(16)); }

}  // namespace allstep::detail
