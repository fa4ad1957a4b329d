#include "runtime/loss/weight_check.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/text.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostClaimsShown = 4;

/// What a weight makes of one term in one micro-batch.
struct Claim {
  TermKey key;
  double weight = 0;
  double count = 0;        ///< 1 for a sum.
  double per_element = 0;  ///< What an element that was added up is multiplied by.
  double tolerance = 0;
  bool weighs_rows_of_sum = false;
  std::string line;
};

bool all_agree(const std::vector<Claim>& claims, double (*figure)(const Claim&)) {
  return std::ranges::all_of(claims, [&](const Claim& claim) {
    const double first = figure(claims[0]);
    return !(std::abs(figure(claim) - first) >
             claim.tolerance * std::min(std::abs(first), std::abs(figure(claim))));
  });
}

// A factor may make up for a weight, as in the recipe for a sum, or differ for reasons of its own.
bool is_contradiction(const std::vector<Claim>& claims) {
  if (claims.size() < 2) return false;
  return std::ranges::all_of(claims, &Claim::weighs_rows_of_sum) ||
         (!all_agree(claims, [](const Claim& claim) { return claim.count / claim.weight; }) &&
          !all_agree(claims, [](const Claim& claim) { return claim.weight * claim.per_element; }));
}

template <typename Claims, typename Line>
std::vector<std::string> first_lines(const Claims& claims, const Line& line) {
  std::vector<std::string> lines;
  for (const auto& claim : claims) {
    if (lines.size() < kMostClaimsShown) lines.push_back(std::invoke(line, claim));
  }
  return lines;
}

}  // namespace

Value to_value(const TermKey& key) {
  return Tuple{key.label,
               key.reduction,
               key.first_operator,
               key.parameter,
               key.ordinal,
               static_cast<int>(key.role),
               static_cast<int>(key.origin)};
}

TermKey key_in(const Value& value) {
  const auto field = [&](std::size_t index) { return value[index].as<std::int64_t>(); };
  return {field(0),
          field(1),
          field(2),
          field(3),
          field(4),
          static_cast<Role>(field(5)),
          static_cast<Origin>(field(6))};
}

Value claims_of(const LabelledLoss& loss, ReadOptions options) {
  const double weight = loss.weight.value_or(0);
  options.fetch_coefficients = options.fetch_counts = true;
  options.saved = SavedTensors::LeaveHooked;
  const LabelledLoss unweighted{loss.loss, std::nullopt, loss.label};
  const Reading reading = read_losses({&unweighted, 1}, options);

  // With as many terms as its weight, the loss may well come from a loop over the samples.
  const auto of_samples = std::ranges::count_if(
      reading.terms, [](const LossTerm& term) { return term.key.role != Role::Once; });
  const bool may_be_loop =
      weight <= static_cast<double>(of_samples + std::ssize(reading.obstacles));
  const auto obstacle = std::ranges::find_if(reading.obstacles, &Obstacle::is_not_linear);
  const bool has_mean = std::ranges::any_of(
      reading.terms, [](const LossTerm& term) { return term.key.role == Role::Mean; });
  List terms;
  for (const LossTerm& term : reading.terms) {
    const bool is_sum = term.key.role == Role::Sum;
    // Beside a mean, a sum may be a penalty that only looks as if it had samples.
    if (!term.is_plain || term.key.origin != Origin::Samples || !reading.obstacles.empty() ||
        term.is_nothing_over_one || (is_sum && has_mean) ||
        (term.alike > 1 && weight == term.alike)) {
      continue;
    }
    TermKey key = term.key;
    key.ordinal += std::int64_t{term.alike} << 32;
    if (of_samples == 1) key.parameter = key.first_operator = 0;
    const double count = is_sum ? 1 : term.count.on_host;
    terms.emplace_back(
        Tuple{to_value(key), count, is_sum ? term.coefficient : term.other_coefficient,
              is_sum && !term.has_size_as_factor && weight > 1 && weight == term.size});
  }
  return Dict{
      {"label", loss.label},
      {"weight", weight},
      // A count in a half type has been rounded.
      {"tolerance", loss.loss.element_size() == 2 ? 2e-2 : 1e-3},
      {"expression", expression_of(loss.loss, options)},
      {"not linear", obstacle == reading.obstacles.end() || may_be_loop ? Value() : obstacle->what},
      {"terms", std::move(terms)}};
}

std::optional<Contradiction> contradiction_in(const std::vector<Value>& claims_of_ranks,
                                              const std::vector<int>& rank_names) {
  std::vector<std::vector<Claim>> by_term;
  std::map<std::int64_t, std::vector<std::string>> lines_by_label;
  std::map<std::int64_t, std::string> not_linear;
  for (std::size_t rank = 0; rank < claims_of_ranks.size(); ++rank) {
    for (const Value& loss : claims_of_ranks[rank].as<List>()) {
      const auto label = loss["label"].as<std::int64_t>();
      const double weight = loss["weight"].as<double>();
      const std::string line = concat("rank ", rank_names[rank], " gave weight ", weight, " to ",
                                      loss["expression"].as<std::string>());
      lines_by_label[label].push_back(line);
      if (!loss["not linear"].is_none()) not_linear[label] = loss["not linear"].as<std::string>();
      for (const Value& term : loss["terms"].as<List>()) {
        const auto& fields = term.as<Tuple>();
        Claim claim{key_in(fields[0]),
                    weight,
                    fields[1].as<double>(),
                    fields[2].as<double>(),
                    loss["tolerance"].as<double>(),
                    fields[3].as<bool>(),
                    line};
        auto same =
            std::ranges::find(by_term, claim.key, [](const auto& claims) { return claims[0].key; });
        if (same == by_term.end()) same = by_term.emplace(same);
        same->push_back(std::move(claim));
      }
    }
  }
  for (const auto& [label, what] : not_linear) {
    if (lines_by_label[label].size() < 2) continue;
    return Contradiction{refusal_for(Obstacle{true, what}),
                         first_lines(lines_by_label[label], std::identity())};
  }
  for (const std::vector<Claim>& claims : by_term) {
    if (!is_contradiction(claims)) continue;
    return Contradiction{
        {claims[0].key.role == Role::Sum
             ? "it is a sum, but was given the weight of a mean"
             : "the weights that were given are not in proportion to the counts in its graph",
         "Leave the weight out: backward(loss) reads each term's own. If you do mean this weight, "
         "make the replica with check_weights off."},
        first_lines(claims, &Claim::line)};
  }
  return std::nullopt;
}

}  // namespace allstep::detail
