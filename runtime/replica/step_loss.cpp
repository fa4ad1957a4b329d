#include "runtime/replica/step_loss.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/loss/weight_check.h"
#include "runtime/replica/replica_state.h"
#include "runtime/replica/term_agreement.h"

namespace allstep::detail {
namespace {

void check_losses(const MicroBatch& micro_batch, const Call& call) {
  std::vector<double> weights;
  for (const auto& [loss, weight, label] : micro_batch.losses) {
    if (weight) weights.push_back(*weight);
    const bool is_used = weight ? *weight > 0 : loss.defined();
    if (is_used && (!loss.defined() || loss.numel() != 1)) {
      throw Error(concat("backward() at ", call.place(), " needs a ", weight ? "mean " : "",
                         "loss with one element, not ",
                         loss.defined() ? concat("shape ", loss.sizes()) : "an undefined tensor"));
    }
  }
  check_weights(weights, call);
}

bool is_positive(double number) { return number > 0; }

}  // namespace

StepLoss::StepLoss(ReplicaState& replica, const std::optional<Declaration>& declaration)
    : replica_(replica), group_(replica.group), declared_(declaration) {}

// ---- This rank's losses

bool StepLoss::reads() const {
  return std::ranges::any_of(micro_batch_->losses, [](const LabelledLoss& each) {
    return !each.weight && each.loss.defined();
  });
}

bool StepLoss::can_count_ahead() const {
  return declared_ && declared_->driver != nullptr && declared_->driver->can_count_ahead();
}

bool StepLoss::has_constant_loss() const {
  return reads() && std::ranges::none_of(losses_, [](const LabelledLoss& each) {
           return each.loss.defined() && each.loss.requires_grad();
         });
}

void StepLoss::set_options() {
  options_.find_parameter = [this](const at::Tensor& tensor) -> std::optional<int> {
    TrackedModel& model = replica_.model;
    if (const std::optional<int> index = model.parameters().find(tensor)) return index;
    if (const auto sharded =
            model.sharded() != nullptr ? model.sharded()->find(tensor) : std::nullopt) {
      return model.parameters().count() + 1 + *sharded;
    }
    // One that has just been added gets its index when the step opens.
    const bool is_new = model.has_changed() && std::ranges::any_of(model.current_parameters(),
                                                                   [&](const at::Tensor& other) {
                                                                     return other.is_same(tensor);
                                                                   });
    return is_new ? std::optional(model.parameters().count()) : std::nullopt;
  };
  options_.has_gathers = replica_.context.graph_collectives.alive > 0;
  options_.fetch_coefficients = replica_.losses.is_early();
}

void StepLoss::read(const MicroBatch& micro_batch, const Call& call) {
  micro_batch_ = &micro_batch;
  losses_ = micro_batch.losses;
  reading_ = {};
  is_tallied_ = false;
  falls_back_ = falls_back_ && declared_;
  set_options();
  try {
    if (micro_batch.failure) std::rethrow_exception(micro_batch.failure);
    check_losses(micro_batch, call);
    if (falls_back_) return read_with_weight(micro_batch.fallback_weight.value_or(0));
    reading_ = read_losses(losses_, options_);
  } catch (...) {
    read_failure_ = std::current_exception();
  }
}

void StepLoss::count_ahead(const MicroBatch& micro_batch, const Call& call) {
  read(micro_batch, call);
  counted_ahead_.push_back(std::exchange(reading_, {}).terms);
  losses_.clear();
  read_failure_ = nullptr;  // It will come again.
}

TermLists StepLoss::terms_to_tally() const {
  if (counted_ahead_.empty()) return {reading_.terms};
  return {counted_ahead_.begin(), counted_ahead_.end()};
}

void StepLoss::read_with_weight(double weight) {
  for (LabelledLoss& each : losses_)
    each.weight = each.weight.value_or(each.loss.defined() ? weight : 0);
  reading_ = read_failure_ ? Reading() : read_losses(losses_, options_);
}

std::vector<double> StepLoss::weights_to_sum() const {
  if (declared_) return declared_->weights.value_or(std::vector<double>());
  if (micro_batch_->fallback_weight) return {*micro_batch_->fallback_weight};
  std::vector<double> weights;
  weights.reserve(losses_.size());
  for (const LabelledLoss& each : losses_) weights.push_back(each.weight.value_or(0));
  // Only the length of a list matters if it is read, and a single loss may stand for no samples.
  if (reads() && (micro_batch_->is_named || has_constant_loss())) weights.clear();
  return weights;
}

bool StepLoss::has_samples() const {
  if (declared_ && declared_->weights) return std::ranges::any_of(*declared_->weights, is_positive);
  const auto is_penalty = [](const LossTerm& term) { return term.key.role == Role::Once; };
  const auto has_some = [&](const LossTerm& term) { return !term.is_empty && !is_penalty(term); };
  return std::ranges::any_of(reading_.terms, has_some) || !reading_.obstacles.empty() ||
         (!reading_.terms.empty() && std::ranges::all_of(reading_.terms, is_penalty));
}

double StepLoss::work() const {
  const std::vector<double> weights = weights_to_sum();
  if (!weights.empty() && weights[0] > 0 && std::isfinite(weights[0])) return weights[0];
  const auto first = std::ranges::find_if(
      reading_.terms, [](const LossTerm& term) { return term.key.role != Role::Once; });
  return first == reading_.terms.end() ? 0
                                       : first->size * (declared_ ? declared_->micro_batches : 1);
}

// ---- The ranks' totals

void StepLoss::add_fields(FusedSum& sum) {
  const bool lacks_totals = declared_ && !declared_->weights;
  const bool to_read = reads() || lacks_totals;
  const int micro_batches = declared_ ? std::max(declared_->micro_batches, 0) : 1;
  opening_.emplace(OpeningFields{
      WeightFields(sum, weights_to_sum()), sum.count(to_read),
      sum.count(to_read && !micro_batch_->fallback_weight),
      sum.count(!losses_.empty() && !has_constant_loss()), sum.count(has_constant_loss()),
      sum.count(!reading_.obstacles.empty()), sum.count(micro_batches > 1),
      sum.add(losses_.empty() && !declared_ ? 0 : micro_batches),
      sum.count(!counted_ahead_.empty()),
      sum.add(replica_.losses.terms().tally(terms_to_tally()))});
}

void StepLoss::add_to_weights(const std::vector<double>& totals) {
  std::vector<double>& weights = result_.weights;
  weights.resize(std::max(weights.size(), totals.size()));
  for (std::size_t term = 0; term < totals.size(); ++term) weights[term] += totals[term];
  any_samples_ = any_samples_ || std::ranges::any_of(totals, is_positive);
}

void StepLoss::take_totals(const FusedSum& sum, const Call& call) {
  const OpeningFields& fields = *opening_;
  totals_ = fields.weights.totals(sum, group_, call);
  is_tallied_ = true;
  terms_.reset();
  uses_declared_ = sum[fields.to_read] == 0;
  if (sum[fields.to_read] == 0) return add_to_weights(totals_);
  if (sum[fields.with_loss] == 0 && sum[fields.with_constant] > 0 &&
      sum[fields.accumulating] == 0 && sum[fields.without_fallback] > 0) {
    throw Error(concat("the loss at ", call.place(),
                       " needs no gradient on any rank: is it detached, or computed without "
                       "gradients? A step without samples is skip()"));
  }
  any_loss_ = any_loss_ || sum[fields.with_loss] > 0;
  const bool has_obstacles = sum[fields.with_obstacles] > 0;
  const std::optional<Refusal> refusal = has_obstacles ? std::nullopt : settle_terms(sum, call);
  if (!has_obstacles && !refusal) return;

  if (refusal && sum[fields.accumulating] > 0 && can_count_ahead()) {
    throw LossRefused(refusal->reason);
  }
  const bool is_alone = group_.size() == 1 && sum[fields.accumulating] == 0;
  uses_declared_ = falls_back_ = sum[fields.without_fallback] == 0;
  terms_.reset();
  if (!falls_back_ && !is_alone) {
    refuse_losses(group_, refusal, {losses_, reading_, options_},
                  replica_.labelled(call, "a refused loss"));
  }
  // One micro-batch on one rank is what one process has, whatever the loss.
  read_with_weight(falls_back_ ? micro_batch_->fallback_weight.value_or(0) : 1);
  for (std::size_t loss = 0; !falls_back_ && loss < losses_.size(); ++loss) {
    totals_.resize(losses_.size());
    totals_[loss] = losses_[loss].weight.value_or(0);
  }
  add_to_weights(totals_);
}

std::optional<Refusal> StepLoss::settle_terms(const FusedSum& sum, const Call& call) {
  const OpeningFields& fields = *opening_;
  LossHistory& history = replica_.losses;
  TermTable& table = history.terms();
  std::span<const double> tallies = sum[fields.tally];
  std::vector<double> again;
  if (TermTable::has_news(tallies)) {
    const Call label = replica_.labelled(call, "terms of the loss");
    if (auto refusal =
            learn_terms(group_, table, terms_to_tally(), {losses_, reading_, options_}, label))
      return refusal;
    history.notice_new_terms();
    again = group_.state().reduce(table.tally(terms_to_tally()), ReduceOp::Sum, label);
    tallies = again;
  }
  const bool accumulates = sum[fields.accumulating] > 0;
  auto settled = table.settle(tallies, accumulates);
  if (auto* refusal = std::get_if<Refusal>(&settled)) return std::move(*refusal);
  auto& totals = std::get<std::vector<TermTotal>>(settled);
  any_samples_ =
      any_samples_ || accumulates ||
      std::ranges::any_of(totals, [](const TermTotal& total) { return total.ranks > 0; });

  std::optional<TermTotals::Accumulation> accumulation;
  if (accumulates && sum[fields.counted_ahead] > 0) {
    accumulation = {.is_counted = true};
  } else if (accumulates) {
    accumulation = {sum[fields.micro_batches] / std::max(sum[fields.with_loss], 1.0),
                    sum[fields.without_fallback] > 0 ? totals_ : std::vector<double>()};
    accumulation->can_be_counted = can_count_ahead();
  }
  const bool counts_on_device = std::ranges::any_of(totals, &TermTotal::on_device);
  terms_.emplace(group_, history, std::move(totals), terms_to_tally(), std::move(accumulation),
                 counts_on_device ? replica_.labelled(call, "counts of the loss") : call);
  if (!accumulates) {
    LastStep part;
    terms_->report(part);
    add_to_weights(part.weights);
    const at::Tensor& earlier = result_.weights_on_device;
    const bool adds = earlier.defined() && part.weights_on_device.defined() &&
                      earlier.numel() == part.weights_on_device.numel();
    result_.weights_on_device = adds ? earlier.add(part.weights_on_device) : part.weights_on_device;
  }
  return terms_->refusal();
}

void StepLoss::forbid_division() {
  if (terms_) terms_->forbid_factor();
}

// ---- Shares

std::vector<Share> StepLoss::shares_of_given(const Call& call) {
  if (!falls_back_ && std::ranges::any_of(losses_, [](const LabelledLoss& each) {
        return !each.weight && each.loss.defined();
      })) {
    throw Error(concat("backward() at ", call.place(),
                       " needs a weight, since the step's first micro-batches had one or were "
                       "skipped. To have it read, give begin_step() only the micro-batches"));
  }
  if (!falls_back_ && !losses_.empty() && declared_ && declared_->weights &&
      losses_.size() != totals_.size()) {
    throw Error(concat("backward() at ", call.place(), " has ", losses_.size(),
                       " loss terms, but begin_step() was given ", declared_->weights->size(),
                       " weights"));
  }
  given_.resize(totals_.size());
  if (falls_back_ && !given_.empty()) given_[0] += micro_batch_->fallback_weight.value_or(0);
  std::vector<Share> shares;
  for (const LossTerm& term : reading_.terms) {
    const std::size_t place = falls_back_ ? 0 : reading_.branches[term.branch].loss;
    const double weight = term.count.on_host;
    if (!falls_back_ && weight > 0) given_.at(place) += weight;
    shares.push_back({weight > 0 && totals_.at(place) > 0 ? weight / totals_[place] : 0});
  }
  return shares;
}

void StepLoss::complain(const Refusal& refusal, const Call& call) {
  if (!complaint_.empty()) return;
  const std::string expression = ReadLosses{losses_, reading_, options_}.expression();
  complaint_ = refusal_message(
      refusal, {concat("rank ", group_.state().global_rank(group_.rank()), " has ", expression)},
      call);
}

// A rank that has a complaint still runs backward, since the others may wait for it in the model.
std::vector<Share> StepLoss::shares_of_read(const Call& call) {
  auto shares = terms_->shares_of(reading_, is_tallied_);
  if (const auto* refusal = std::get_if<Refusal>(&shares)) {
    complain(*refusal, call);
    return std::vector<Share>(reading_.terms.size());
  }
  return std::get<std::vector<Share>>(std::move(shares));
}

std::unique_ptr<ScaledBranches> StepLoss::weigh(bool is_last, const Call& call) {
  if (read_failure_) std::rethrow_exception(read_failure_);
  const std::vector<Share> of_terms = terms_ ? shares_of_read(call) : shares_of_given(call);
  if (is_last) check_declared_totals(call);
  std::optional<std::vector<Share>> shares = shares_of_branches(reading_, of_terms);
  if (!shares) {
    complain({"terms with different counts share a learnt factor, or a part of their graph",
              "Multiply each term by the factor, and then add them up."},
             call);
    shares.emplace(reading_.branches.size());
  }
  had_samples_ = had_samples_ || std::ranges::any_of(of_terms, std::not_fn(&Share::is_zero));
  loss_.add(losses_, reading_, *shares);
  if (MicroBatchReport* report = micro_batch_->report) {
    if (report->own_part) report->own_part->add(losses_, reading_, *shares);
    report->has_sum = terms_ && terms_->has_sum();
  }

  const bool is_split = group_.size() > 1 || (declared_ && declared_->micro_batches > 1);
  if (is_split && replica_.losses.is_early() && replica_.options.check_weights &&
      micro_batch_->checks_weights) {
    for (const LabelledLoss& each : losses_) {
      if (each.weight > 0 && each.loss.requires_grad())
        claims_.push_back(claims_of(each, options_));
    }
  }
  auto scaled = std::make_unique<ScaledBranches>(losses_.size(), reading_, *shares);
  // The graph must not outlive backward on account of the step.
  reading_ = {};
  losses_.clear();
  return scaled;
}

void StepLoss::check_declared_totals(const Call& call) const {
  if (!uses_declared_ || !declared_ || !declared_->weights) return;
  const std::vector<double>& declared = *declared_->weights;
  std::vector<double> given = given_;
  given.resize(declared.size());
  for (std::size_t term = 0; term < declared.size(); ++term) {
    if (std::abs(given[term] - declared[term]) <= 1e-6 * declared[term]) continue;
    throw Error(concat("the weights of the micro-batches add up to ", join(given), " at ",
                       call.place(), ", but begin_step() was given ", join(declared)));
  }
}

// ---- The end of the step

void StepLoss::add_fields(FusedAllReduce& all) {
  loss_field_ = all.add_doubles({&loss_.on_host, 1}, group_.rank(), group_.size());
  unknown_field_ = all.add_flag(!loss_.is_known);
  on_device_field_ = all.add_flag(loss_.on_device.defined());
  speaks_field_ = all.add_flag(!complaint_.empty() || !claims_.empty());
  if (terms_) terms_->add_fields(all);
}

at::Tensor StepLoss::close(const FusedAllReduce& all, const Call& call) {
  if (all.any(speaks_field_)) {
    settle_complaints(group_, complaint_, claims_, replica_.labelled(call, "weights of the loss"));
  }
  at::Tensor divisor;
  if (may_divide()) {
    divisor = terms_->close(all, replica_.labelled(call, "counts of the loss"));
    terms_->report(result_);
  }
  // Empty weights say that all ranks have skipped.
  if (result_.weights.empty() && any_loss_) result_.weights = {1};
  if (all.any(unknown_field_)) return divisor;

  const double on_host = all.sums(loss_field_)[0];
  at::Tensor& loss = result_.loss;
  const auto options = at::device(group_.device()).dtype(at::kDouble);
  if (all.any(on_device_field_)) {
    loss = loss_.on_device.defined() ? loss_.on_device : at::full({}, 0, options);
    if (group_.size() > 1)
      group_.all_reduce(loss, ReduceOp::Sum, replica_.labelled(call, "the loss"));
    if (on_host != 0) loss.add_(on_host);
  } else {
    loss =
        group_.device().is_cpu() ? c10::scalar_to_tensor(on_host) : at::full({}, on_host, options);
  }
  if (divisor.defined()) loss.div_(divisor);
  return divisor;
}

}  // namespace allstep::detail
