#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

// Errors name a process by its rank in the whole job, also when they come from a sub-group.
namespace allstep {

/// The base of everything that allstep throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks called different collectives. The message is a table of who called what, and where.
class MismatchError : public Error {
 public:
  struct RankCall {
    int rank = 0;
    std::string description;  ///< Empty if the rank has not got that far.
    bool in_model = false;    ///< Part of a model's forward or backward, as SyncBatchNorm's are.
  };

  explicit MismatchError(const std::string& message, std::vector<RankCall> calls = {})
      : Error(message), calls_(std::make_shared<std::vector<RankCall>>(std::move(calls))) {}

  const std::vector<RankCall>& calls() const { return *calls_; }

  /// Whether some rank's call is part of a model.
  bool in_model() const {
    for (const RankCall& call : calls()) {
      if (call.in_model) return true;
    }
    return false;
  }

 private:
  std::shared_ptr<const std::vector<RankCall>> calls_;  ///< Copying an exception must not throw.
};

/// Another rank failed, died, left or missed the deadline.
class PeerError : public Error {
 public:
  enum class Cause : std::uint8_t { Failed, Died, Left, TimedOut };

  PeerError(int rank, const std::string& message, Cause cause = Cause::Failed)
      : Error(message + " (caused by rank " + std::to_string(rank) + ")"),
        rank_(rank),
        cause_(cause) {}

  int rank() const { return rank_; }
  Cause cause() const { return cause_; }

  /// The same error with more at the end of its message.
  PeerError with_advice(const std::string& advice) const {
    PeerError longer = *this;
    static_cast<Error&>(longer) = Error(what() + advice);
    return longer;
  }

 private:
  int rank_;
  Cause cause_;
};

}  // namespace allstep
