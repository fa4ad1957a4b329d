#pragma once

#include <algorithm>
#include <cstdint>

#include "common/seconds.h"

namespace allstep::detail::messages {

/// Whether messages between hosts are compressed. With Auto they are while that saves time.
enum class Compression : std::uint8_t { Auto, On, Off };

/// Decides whether to compress the next message, by an account of time: what compression has saved
/// on the link, less what it has cost. So the decision follows both the link and the data.
class CompressionAccount {
 public:
  bool allows_compression() const { return balance_ >= Seconds(0); }

  void note_compressed(Seconds saved, Seconds spent) {
    balance_ = std::min(balance_ + saved - spent, kHighestBalance);
  }
  /// Earns the next trial, since later data may compress better.
  void note_uncompressed(Seconds on_the_link) { balance_ += kShareForTrials * on_the_link; }

 private:
  /// The most that compression loses where it does not pay, as a share of the link's time.
  static constexpr double kShareForTrials = 0.005;
  /// Outlasts a stretch of data that does not compress, but not a lasting change.
  static constexpr Seconds kHighestBalance{10e-3};

  Seconds balance_{1e-3};  ///< Pays for the first message, which finds the codec cold.
};

}  // namespace allstep::detail::messages
