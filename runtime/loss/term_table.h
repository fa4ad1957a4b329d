#pragma once

#include <set>
#include <span>
#include <variant>
#include <vector>

#include "runtime/loss/term.h"

namespace allstep::detail {

/// Why the ranks' losses make no global loss.
struct Refusal {
  std::string reason;
  std::string remedy;
  /// Whether it would be wrong with any weight, too.
  bool is_not_linear = false;
};

Refusal refusal_for(const Obstacle& obstacle);

/// What the ranks have of one term.
struct TermTotal {
  Role role = Role::Mean;
  int ranks = 0;           ///< On which it is not empty.
  double count = 0;        ///< Over the ranks that have theirs on the host.
  double size = 0;         ///< The sum of LossTerm::size.
  bool on_device = false;  ///< Whether some rank's count lies on its device.
  bool is_listed = false;  ///< Whether some rank has it, if only empty.
  bool is_on_all = false;  ///< Whether every rank that has a term has this one.
  double coefficient = 0;  ///< For the role.
  std::optional<double> common_evidence;
  /// Where the term is counted. That is another slot if the ranks reach it by other parameters.
  std::size_t slot = 0;
};

/// Matches the terms of the ranks' losses, and decides their roles.
///
/// Every rank has the same table, with a slot for each term that any rank has had. Each rank fills
/// a tally, and the sum of the tallies is all that the decision needs. Only a term that is not in
/// the table yet takes more: the ranks exchange their keys, learn() them, and tally again.
class TermTable {
 public:
  static constexpr std::size_t kMostSlots = 512;

  std::size_t size() const { return slots_.size(); }
  const TermKey& key(std::size_t slot) const { return slots_[slot].key; }
  std::optional<std::size_t> find(const TermKey& key) const;

  /// Each list counts as a rank of its own.
  std::vector<double> tally(const TermLists& lists) const;
  /// Whether a sum of tallies holds a term that the table lacks.
  static bool has_news(std::span<const double> sums);
  /// Takes each rank's keys.
  std::optional<Refusal> learn(const std::vector<std::vector<TermKey>>& keys);

  /// A total for each slot. With `more_to_come`, they are those of a step's first micro-batches.
  std::variant<std::vector<TermTotal>, Refusal> settle(std::span<const double> sums,
                                                       bool more_to_come);
  /// Whether a term of a later micro-batch agrees with its total, which takes over what it lacks.
  /// `coefficient` is coefficient_in() that micro-batch.
  std::optional<Refusal> admit(const LossTerm& term, double coefficient, TermTotal& total) const;
  /// The coefficient of the term in that role, or of all that share its slot.
  static double coefficient_in(std::span<const LossTerm> terms, const LossTerm& term, Role role);
  /// What an empty term adds to the count on the host.
  double count_of_empty(const LossTerm& term, std::size_t slot) const;

 private:
  struct Slot {
    TermKey key;
    // What earlier steps have shown, for a step in which the ranks' shares happen to be alike.
    std::optional<Role> role;
    bool is_beyond_doubt = false;
    std::optional<bool> divides_by_own_count;
  };
  using Sums = std::vector<double>;

  Sums tally_one(std::span<const LossTerm> terms) const;
  std::optional<Refusal> match(Sums& sums, std::vector<TermTotal>& totals);
  static std::optional<Refusal> decide(Slot& slot, const double* sums, bool more_to_come,
                                       TermTotal& total);

  std::vector<Slot> slots_;
  /// Pairs of slots that one loss has had both of, and that are therefore two terms.
  std::set<std::pair<std::size_t, std::size_t>> together_;
};

}  // namespace allstep::detail
