#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace allstep::launcher {

/// Bad usage, config or data. Starting again would not help.
inline constexpr int kUsageCode = 2;
/// The workers saved and stopped on a signal: EX_TEMPFAIL.
inline constexpr int kSavedCode = 75;
/// As in a shell.
inline constexpr int kCannotExecuteCode = 126;
inline constexpr int kNotFoundCode = 127;
constexpr int signal_code(int signal) { return 128 + signal; }

/// Ends the launcher with a message and an exit code.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, int code = 1) : runtime_error(message), code_(code) {}
  int code() const { return code_; }

 private:
  int code_;
};

class UsageError : public Error {
 public:
  explicit UsageError(const std::string& message) : Error(message, kUsageCode) {}
};

/// Throws an Error: "cannot <action>: <what errno says>".
[[noreturn]] void throw_errno(std::string_view action);

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

struct Pipe {
  Descriptor read;
  Descriptor write;
};

Pipe make_pipe();
void set_nonblocking(int descriptor);

/// Blocks until all is written. On failure returns false and leaves errno set.
bool write_all(int descriptor, std::string_view bytes);

/// Reads to the end of the file, or `limit` bytes.
std::string read_all(int descriptor, std::size_t limit);

/// At most the first `limit` bytes of a file, or nothing if it cannot be opened.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 1 << 16);

/// An environment variable that is set and not empty.
std::optional<std::string> variable(const std::string& name);

std::string host_name();
std::string random_bytes(std::size_t count);

/// "SIGTERM" for 15, and back.
std::string signal_name(int signal);
std::optional<int> signal_number(std::string_view name);

/// Prints to stdout, and returns an exit code.
int print(std::string_view text);

/// Prints "allstep: <message>" to stderr. Not for use while workers run: it may block.
void say(std::string_view message);

}  // namespace allstep::launcher
