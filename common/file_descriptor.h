#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

namespace allstep::detail {

/// Owns a file descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Throws an Error: "cannot <action>: <what errno says>".
[[noreturn]] void throw_errno(const std::string& action);

struct Pipe {
  FileDescriptor read;
  FileDescriptor write;
};

Pipe make_pipe();
void set_nonblocking(int descriptor);

/// Blocks until all is written. On failure returns false and leaves errno set.
bool write_all(int descriptor, std::string_view bytes);

/// Reads to the end of the file, or `limit` bytes.
std::string read_all(int descriptor, std::size_t limit);

}  // namespace allstep::detail
