#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

namespace allstep::detail {

/// Whether two lists of samples' checksums differ in more than rounding and augmentation explain.
bool many_items_differ(const List& one, const List& other);

/// Settings on which the ranks must agree, although each sets them alone.
///
/// A collective that happens anyway carries digest(), and all ranks call check() if theirs differ.
/// A topic that only some ranks have is no conflict, and check() takes it out of the digest.
///
/// What follows a '#' in a topic means something on this rank only. Topics that are the same up to
/// there are paired by their values, and a rank may have more of them than another.
class SharedSettings {
 public:
  static SharedSettings& of(Comm& group);

  enum class Kind : std::uint8_t {
    Exact,
    /// Each value is a list with a checksum for each of some samples. Rounding or a rare
    /// augmentation may change a few, so lists conflict if over a third of their items differ.
    /// check() drops such a topic, whose digest may go on differing.
    SampleChecksums,
  };

  /// Replaces the topic's values: numbers, strings, and lists or tuples of them. Messages call the
  /// topic by its name, as in "the ranks disagree on `key` of `topic`", and end with the remedy.
  void declare(const std::string& topic, Dict values, std::string remedy = "",
               Kind kind = Kind::Exact);
  void forget(const std::string& topic);

  /// Brings the topics up to date before results are joined or saved. Whoever has such topics sets
  /// it.
  std::function<void()> declare_for_results = [] {};

  std::uint64_t digest() const;

  /// Collective. Throws on all ranks if they have different values for a topic.
  void check(const Group& group, const Call& call);

 private:
  struct Topic {
    Value values;
    std::string remedy;
    std::uint64_t hash = 0;
    bool unpaired = false;
    Kind kind = Kind::Exact;
  };

  mutable std::mutex mutex_;
  std::map<std::string, Topic> topics_;
};

}  // namespace allstep::detail
