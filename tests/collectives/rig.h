#pragma once

#include <gtest/gtest.h>

#include "collectives/communicator.h"
#include "collectives/store.h"

// The conformance suite runs as one process per rank, and all run the same tests in the same order.
// test_backends.py starts them, with ALLSTEP_TEST_BACKEND and ALLSTEP_TEST_FOLDER.
namespace allstep::test {

using detail::Buffer;
using detail::Communicator;
using detail::DataType;
using detail::Seconds;

/// Raw memory. A string copies and compares quickly even in a build that is not optimised.
using Bytes = std::string;

int rank();
int size();

/// A communicator, and the memory that it works on.
class Rig {
 public:
  virtual ~Rig() = default;

  virtual Communicator& communicator() = 0;

  /// Collective for some backends. Memory of the backend's kind that holds `bytes`.
  virtual Buffer upload(const Bytes& bytes, DataType type);
  virtual Bytes download(const Buffer& buffer);
};

/// Host memory, the communicator's own if `allocates`.
std::unique_ptr<Rig> host_rig(std::shared_ptr<Communicator> communicator, bool allocates = false);

/// A way to set a backend up. The first of each backend is the one that jobs use.
struct Variant {
  std::string name;
  std::function<std::unique_ptr<Rig>(detail::Store&, Seconds timeout)> connect;
};

inline void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

/// The hosts that the ranks of a two_levels variant pretend to be on.
inline const std::vector<std::string> kUnevenHosts{"a", "b", "a", "c", "a"};

/// Those of the backend under test.
std::vector<Variant> variants();
std::vector<Variant> mpi_variants();
std::vector<Variant> nccl_variants();

class RankTest : public testing::TestWithParam<Variant> {
 protected:
  /// Collective. Returns on all ranks at about the same time.
  std::unique_ptr<Rig> connect(Seconds timeout = Seconds(60));

  /// Collective, past the backend. Every rank's `value`.
  std::vector<std::string> meet(const std::string& value = "");

  /// A store that this test has to itself.
  std::unique_ptr<detail::Store> open_store(const std::string& name) const;

 private:
  int connections_ = 0;
  int meetings_ = 0;
};

}  // namespace allstep::test
