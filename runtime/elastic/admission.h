#pragma once

#include <allstep/detail/stateful.h>

#include <filesystem>
#include <map>
#include <string>

namespace allstep::detail {

/// Keeps a process whose code, config, model, data or folder is not the job's out of a job with
/// --min-ranks.
///
/// Each process describes itself before run(). There the first ranks write what they agree on into
/// the checkpoint directory, and a joiner compares itself with that before it asks to be admitted.
/// So do the ranks that the same launcher starts again after a failure.
class Admission {
 public:
  static Admission& of(const Group& group);

  /// Adds to this process's description, unless run() has begun. A value is text, or a list with a
  /// checksum for each of some samples. What only one of two processes describes is not compared.
  static void describe(const Group& group, const Dict& facts);
  static void describe_tracked(const Group& group, const std::string& name, Stateful& object);

  /// Collective among the first ranks, and not on a joiner, which throws if it is turned away.
  void enter(const Group& group, const std::filesystem::path& directory, const Call& call);

 private:
  Dict agreed_facts(const Group& group, const Call& call) const;
  bool has_other(const std::string& subject, const Value& theirs) const;
  /// A line for each of the first few.
  std::string differences_from(const Dict& jobs) const;

  std::map<std::string, Value> facts_;
};

}  // namespace allstep::detail
