#include "runtime/replica/term_agreement.h"

#include <allstep/gather.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/loss/shares.h"
#include "runtime/loss/weight_check.h"
#include "runtime/replica/micro_batch.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostRanksShown = 4;

std::vector<TermKey> distinct_keys(std::span<const LossTerm> terms) {
  std::vector<TermKey> keys;
  for (const LossTerm& term : terms) {
    if (std::ranges::count(keys, term.key) == 0) keys.push_back(term.key);
  }
  return keys;
}

/// The value of the terms that count once on trust: those that may hide samples of this rank.
Value value_of_trusted_terms(const ReadLosses& own, const TermKey& key) {
  const std::vector<LossTerm>& terms = own.reading.terms;
  LossSum sum;
  for (std::size_t index = 0; index < own.reading.branches.size(); ++index) {
    const Branch& branch = own.reading.branches[index];
    const auto has_it = [&](const LossTerm& term) {
      return term.branch == index && term.key == key;
    };
    const auto has_samples = [&](const LossTerm& term) {
      return term.key.label == key.label && term.key.role != Role::Once;
    };
    if (std::ranges::none_of(terms, has_it)) continue;
    if (std::ranges::none_of(terms, has_samples))
      return own.losses[branch.loss].loss.item<double>();
    const at::Tensor value = value_in_loss(branch);
    if (!value.defined() || std::ranges::any_of(terms, [&](const LossTerm& term) {
          return term.branch == index && has_samples(term);
        })) {
      return {};
    }
    sum.on_host += value.item<double>();
  }
  return sum.on_host;
}

}  // namespace

std::string ReadLosses::expression() const {
  std::vector<std::string> parts;
  for (const LabelledLoss& each : losses) {
    parts.push_back(each.weight ? concat("a mean of ", *each.weight)
                                : expression_of(each.loss, options));
  }
  return join(parts, "; ");
}

std::optional<Refusal> learn_terms(const Group& group, TermTable& table, const TermLists& lists,
                                   const ReadLosses& own, const Call& call) {
  List own_keys;
  for (const std::span<const LossTerm> terms : lists) {
    List keys;
    for (const TermKey& key : distinct_keys(terms)) keys.push_back(to_value(key));
    own_keys.emplace_back(std::move(keys));
  }
  List own_values;
  for (const TermKey& key : distinct_keys(own.reading.terms)) {
    if (key.role != Role::Once || key.origin == Origin::Parameters || group.size() == 1) continue;
    own_values.emplace_back(Tuple{to_value(key), value_of_trusted_terms(own, key)});
  }

  std::vector<std::vector<TermKey>> keys;
  std::vector<std::pair<TermKey, double>> values;
  for (const Value& of_rank :
       gather_each(group, Dict{{"keys", own_keys}, {"values", own_values}}, call)) {
    for (const Value& list : of_rank["keys"].as<List>()) {
      std::ranges::transform(list.as<List>(), std::back_inserter(keys.emplace_back()), key_in);
    }
    for (const Value& pair : of_rank["values"].as<List>()) {
      const auto& fields = pair.as<Tuple>();
      if (!fields[1].is_none()) values.emplace_back(key_in(fields[0]), fields[1].as<double>());
    }
  }
  for (const auto& [key, value] : values) {
    const double first = std::ranges::find(values, key, &std::pair<TermKey, double>::first)->second;
    if (std::abs(value - first) > 1e-4 * std::abs(first)) {
      return Refusal{"a term looks like one that all ranks share, but its value differs",
                     "If it is a mean over samples, say so: backward(loss, samples)."};
    }
  }
  return table.learn(keys);
}

std::string refusal_message(const Refusal& refusal, const std::vector<std::string>& lines,
                            const Call& call) {
  return concat("the loss at ", call.place(),
                " would not give one process's gradient: ", refusal.reason, ".\n  ",
                join(lines, "\n  "), "\n", refusal.remedy);
}

void refuse_losses(const Group& group, std::optional<Refusal> refusal, const ReadLosses& own,
                   const Call& call) {
  const std::vector<Obstacle>& obstacles = own.reading.obstacles;
  const Value obstacle =
      obstacles.empty() ? Value() : Tuple{obstacles[0].is_not_linear, obstacles[0].what};
  std::vector<std::string> lines;
  std::vector<std::string> shown;
  const std::vector<Value> all = gather_each(group, Tuple{obstacle, own.expression()}, call);
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto& fields = all[rank].as<Tuple>();
    const bool is_cause = !refusal && !fields[0].is_none();
    if (is_cause) {
      const auto& cause = fields[0].as<Tuple>();
      refusal = refusal_for(Obstacle{cause[0].as<bool>(), cause[1].as<std::string>()});
    }
    const auto& expression = fields[1].as<std::string>();
    if (expression.empty() || (!is_cause && (shown.size() >= kMostRanksShown ||
                                             std::ranges::count(shown, expression) > 0))) {
      continue;
    }
    shown.push_back(expression);
    lines.push_back(concat("rank ", group.state().global_rank(rank), " has ", expression));
  }
  throw LossRefused(refusal_message(refusal.value_or(Refusal()), lines, call));
}

void settle_complaints(const Group& group, const std::string& complaint, const List& claims,
                       const Call& call) {
  std::vector<Value> all_claims;
  std::vector<int> names;
  for (const Value& of_rank : gather_each(group, Tuple{complaint, claims}, call)) {
    const auto& fields = of_rank.as<Tuple>();
    if (!fields[0].as<std::string>().empty()) throw LossRefused(fields[0].as<std::string>());
    names.push_back(group.state().global_rank(static_cast<int>(all_claims.size())));
    all_claims.push_back(fields[1]);
  }
  if (const std::optional<Contradiction> found = contradiction_in(all_claims, names)) {
    throw Error(refusal_message(found->refusal, found->lines, call));
  }
}

}  // namespace allstep::detail
