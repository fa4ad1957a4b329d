#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/file.h"

// What `allstep verify` asks of the workers, and what they tell it. They share a folder.
namespace allstep::detail {

inline constexpr const char* kTrialVariable = "ALLSTEP_VERIFY";

/// Something that a worker has seen. A distance is relative, and is from the reference's value.
struct Observation {
  enum class Kind : std::uint8_t {
    Step,       ///< Begins the observations of a step. The value is its coarsest type's epsilon.
    Weight,     ///< The distance of what the updates so far have added to a parameter.
    Layer,      ///< The distance of an input or output. The detail is the layer that computed it.
    Shape,      ///< The same where the ranks have another number of elements, by this factor.
    Attribute,  ///< A number that forward has changed in a module is not the reference's.
    Count,      ///< The distance of what the loss's terms are means over.
    Loss,       ///< Its distance.
    Factor,     ///< All gradients are the reference's times this.
    Gradient,   ///< Its distance.
    Buffer,     ///< Its distance.
    Schedule,   ///< The run has taken a step that the reference has not.
    Replica,    ///< The program has made one.
    Split,      ///< allstep has split a batch. The detail gives the shares.
    Doubt,      ///< Something that may differ between the runs of a right program.
    Refusal,    ///< A step has thrown one of allstep's errors.
    Obstacle,   ///< Why the run cannot go on being compared.
    Stop,       ///< The run has taken all of its steps.
  };

  Kind kind = Kind::Step;
  double value = 0;
  std::string name;
  std::string detail;
};

/// One run of the program under `allstep verify`.
struct Trial {
  enum class Role : std::uint8_t {
    Reference,  ///< One rank, which records its steps.
    Uneven,     ///< Several ranks with uneven shares, which compare theirs with those.
    Even,       ///< The same with even shares.
    Control,    ///< One rank whose weights are off by rounding, to see what that does.
  };

  Path folder;
  Role role = Role::Reference;
  int ranks = 0;  ///< Of the runs that have several.
  int steps = 0;

  /// The value of kTrialVariable.
  std::string to_text() const;
  static std::optional<Trial> from_environment();

  /// How many ranks this run has.
  int size() const { return role == Role::Uneven || role == Role::Even ? ranks : 1; }
  Path own_folder() const;
  /// Where the reference records a step. They count from 1, over all replicas.
  Path record_of(int step) const;

  /// Any rank may call this.
  void report(const std::vector<Observation>& observations) const;
  std::vector<Observation> reported() const;
};

}  // namespace allstep::detail
