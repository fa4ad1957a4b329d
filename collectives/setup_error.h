#pragma once

#include <allstep/error.h>

namespace allstep::detail {

/// A start-up that will fail again until the user corrects something. Any other failure of a job's
/// start-up may pass, and reaches the program as a PeerError.
class SetupError : public Error {
 public:
  using Error::Error;
};

/// For a part of start-up that checks the user's set-up, so that its own failures are SetupErrors.
template <typename Check>
decltype(auto) checking_setup(const Check& check) {
  try {
    return check();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    throw SetupError(error.what());
  }
}

}  // namespace allstep::detail
