#pragma once

#include <stdexcept>
#include <string>

namespace allstep {

/// The base of everything that allstep throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks called different collectives. The message is a table of who called what, and where.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// Another rank died, left, failed or missed the deadline.
class PeerError : public Error {
 public:
  // The launcher looks for this suffix to report the first cause, not the ranks that fell after it.
  PeerError(int rank, const std::string& message)
      : Error(message + " (caused by rank " + std::to_string(rank) + ")"), rank_(rank) {}

  int rank() const { return rank_; }

 private:
  int rank_;
};

}  // namespace allstep
