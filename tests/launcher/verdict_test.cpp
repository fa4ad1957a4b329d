#include "launcher/verify/verdict.h"

#include <gtest/gtest.h>

#include <map>

#include "common/text.h"

namespace allstep::launcher {
namespace {

using enum Observation::Kind;
using Role = Trial::Role;

constexpr double kFloat32 = 0x1p-23;
constexpr double kBFloat16 = 0x1p-7;

/// A run whose steps have gradients at these distances.
TrialResult with_gradients(const std::vector<double>& distances, double epsilon = kFloat32) {
  TrialResult run{.seen = {{Observation::Kind::Replica}, {Split, 0, "", "2 + 1"}}};
  for (const double distance : distances) {
    run.seen.push_back({Step, epsilon, concat("step ", run.steps() + 1), "train.py:1"});
    run.seen.push_back({Gradient, distance, "weight"});
  }
  return run;
}

TrialResult failing(TrialResult run) {
  run.has_failed = true;
  return run;
}

/// Throws if it is asked for a run that is not given. The reference has two steps.
Verdict verdict_on(std::map<Role, TrialResult> runs) {
  runs.try_emplace(Role::Reference, with_gradients({0, 0}));
  return judge(2, [&](Role role) { return runs.at(role); });
}

Verdict::Outcome outcome_of(const TrialResult& ranks, const TrialResult& control) {
  return verdict_on({{Role::Uneven, ranks}, {Role::Control, control}}).outcome;
}

TEST(Verdict, GoesByTheCoarsestType) {
  const TrialResult exact = with_gradients({0, 0});
  EXPECT_EQ(outcome_of(with_gradients({0.01, 0.01}, kBFloat16), exact), Verdict::Agree);
  EXPECT_EQ(outcome_of(with_gradients({0.01, 0.01}), exact), Verdict::Differ);
  EXPECT_EQ(outcome_of(with_gradients({1e-7, 1e-7}), exact), Verdict::Agree);
  EXPECT_EQ(outcome_of(with_gradients({1e-7, 1e-7}, 0x1p-52), exact), Verdict::Differ);
}

TEST(Verdict, TheControlExcusesOnlyWhatRoundingCanDo) {
  const TrialResult noisy = with_gradients({0, 1e-3});
  EXPECT_EQ(outcome_of(with_gradients({2e-3, 2e-3}), noisy), Verdict::Agree);
  EXPECT_EQ(outcome_of(with_gradients({2e-2, 2e-2}), noisy), Verdict::Differ);
  EXPECT_EQ(outcome_of(with_gradients({1, 1}), with_gradients({1, 1})), Verdict::CannotTell);
}

TEST(Verdict, OneSmallGradientAloneIsAKink) {
  const TrialResult exact = with_gradients({0, 0});
  TrialResult ranks = with_gradients({0, 5e-3});
  EXPECT_EQ(outcome_of(ranks, exact), Verdict::Agree);
  EXPECT_EQ(outcome_of(with_gradients({0, 0.1}), exact), Verdict::Differ);
  ranks.seen.push_back({Loss, 1e-3});
  EXPECT_EQ(outcome_of(ranks, exact), Verdict::Differ);
}

TEST(Verdict, EvenSharesAreTriedAfterACrashButNotAfterARefusal) {
  TrialResult crashed = failing(with_gradients({}));
  const Verdict even = verdict_on({{Role::Uneven, crashed}, {Role::Even, with_gradients({0, 0})}});
  EXPECT_EQ(even.outcome, Verdict::Agree);
  EXPECT_TRUE(contains(even.report, "With uneven shares the program fails"));
  EXPECT_EQ(verdict_on({{Role::Uneven, crashed}, {Role::Even, crashed}}).outcome, Verdict::Differ);
  crashed.seen.push_back({Refusal, 0, "it is not linear"});
  const Verdict refused = verdict_on({{Role::Uneven, crashed}});
  EXPECT_EQ(refused.outcome, Verdict::Differ);
  EXPECT_TRUE(contains(refused.report, "it is not linear"));
}

TEST(Verdict, NothingComparedIsNoAgreement) {
  EXPECT_EQ(verdict_on({{Role::Uneven, failing({})}}).outcome, Verdict::CannotTell);
  EXPECT_EQ(verdict_on({{Role::Uneven, with_gradients({0})}}).outcome, Verdict::Differ);
  const TrialResult overflows{.seen = {{Step}, {Step}}};
  EXPECT_EQ(verdict_on({{Role::Uneven, overflows}}).outcome, Verdict::CannotTell);
}

}  // namespace
}  // namespace allstep::launcher
