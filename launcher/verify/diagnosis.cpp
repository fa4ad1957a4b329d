#include "launcher/verify/diagnosis.h"

#include <algorithm>
#include <iomanip>

#include "common/text.h"

namespace allstep::launcher {
namespace {

using Sign = Observation::Kind;

struct Explanation {
  std::string cause;
  std::string remedy;
};

std::string percent(double distance) { return concat(std::setprecision(3), 100 * distance, '%'); }

/// What stands out in a step. Each is null if there is none.
struct Signs {
  explicit Signs(const ObservedStep& step)
      : decisive(step.first_decisive()),
        layer(step.first_beyond(Sign::Layer)),
        shape(first(step, [](const Observation& each) { return each.kind == Sign::Shape; })),
        entry(first(step,
                    [](const Observation& each) {
                      return each.kind == Sign::Layer || each.kind == Sign::Shape;
                    })),
        attribute(step.first_beyond(Sign::Attribute)),
        count(step.first_beyond(Sign::Count)),
        loss(step.first_beyond(Sign::Loss)),
        factor(first(step, [](const Observation& each) { return each.kind == Sign::Factor; })),
        buffer(step.first_beyond(Sign::Buffer)) {
    if (layer != nullptr && shape > layer) shape = nullptr;
  }

  static const Observation* first(const ObservedStep& step, bool (*matches)(const Observation&)) {
    const auto found = std::ranges::find_if(step.seen, matches);
    return found == step.seen.end() ? nullptr : &*found;
  }

  const Observation* decisive;
  const Observation* layer;
  const Observation* shape;  ///< Before `layer`.
  const Observation* entry;  ///< What went into the first module, whether it differs or not.
  const Observation* attribute;
  const Observation* count;
  const Observation* loss;
  const Observation* factor;
  const Observation* buffer;
};

constexpr const char* kGatherRemedy =
    "Compute it from the whole batch, with gather_with_grad() or, if it needs no gradient, "
    "gather().";

Explanation explain_weight(bool is_first_step) {
  if (is_first_step) {
    return {"The model starts from other weights: its seed or its making depends on the ranks.",
            "Seed the program without the number of ranks."};
  }
  return {
      "The gradients of the steps before agree, so the update depends on the ranks: a learning "
      "rate or a limit that is scaled by their number, a schedule that counts this rank's samples, "
      "or an edit of the gradients or the weights.",
      "The batch is global, so keep the values for one process. Count with replica.steps, and "
      "decide by replica.last_step.loss."};
}

Explanation explain_batch_norm(const std::string& layer) {
  return {concat(layer, " takes its statistics from a share or a micro-batch."),
          "Leave batch_norm at \"sync\" (train.sync_batch_norm in a config) and do not accumulate, "
          "or set micro_batch_size. Outside "
          "a replica's model, convert the layer with SyncBatchNorm or call eval()."};
}

Explanation explain_layer(const Signs& signs, bool is_first_step) {
  const std::string& source = signs.layer->detail;
  if (contains(source, "BatchNorm")) return explain_batch_norm(source);
  if (signs.layer == signs.entry) {
    return {
        "The ranks do not get one process's samples: their order or seed depends on the rank, "
        "or the code before the model mixes the samples of a share or normalises by them.",
        "Take batches from allstep.DataLoader, with one seed for all ranks. Make each input "
        "from its own sample alone, or from gather() of the batch."};
  }
  const std::string code =
      source.empty() ? "The code between the modules" : concat("The forward of ", source);
  if (signs.attribute != nullptr && !is_first_step) {
    return {
        concat(code, " depends on ", signs.attribute->name, ", which follows this rank's share."),
        "Count with replica.steps, or all_reduce() the increment."};
  }
  if (signs.shape != nullptr) {
    return {concat(code,
                   " takes in padding, which is only as long as each share needs, or "
                   "compares the samples of a share with each other."),
            "Mask the padding out of every mean, maximum and attention, or pad to a fixed length. "
            "Compare samples after gather_with_grad()."};
  }
  return {concat(code, " mixes the samples of a share, as a mean over the batch does, or uses ",
                 is_first_step ? "the share's size or the rank." : "a counter of this rank's."),
          concat(kGatherRemedy, is_first_step ? "" : " Count with replica.steps.")};
}

Explanation explain_loss(const Signs& signs, bool is_first_step) {
  if (signs.factor != nullptr) {
    return {
        "The loss or its gradient is scaled by a number that depends on the split, such as the "
        "number of ranks or the size of a share.",
        "Leave the factor out: backward() makes the ranks' means into the global one."};
  }
  if (signs.count != nullptr && signs.shape == nullptr) {
    return {
        "The loss counts other things on the ranks: its weight is not what it is the mean over, "
        "its class weights come from the share, or "
        "it covers padding or pairs of samples.",
        "Leave the weight out of backward(), and mask the padding. For pairs, gather_with_grad() "
        "the samples. Take class weights from the whole data set."};
  }
  if (signs.shape != nullptr) {
    return {
        "The loss covers other elements on the ranks: padding, which is only as long as each "
        "share needs, or pairs of samples, as with negatives from the batch.",
        "Mask the padding, as with ignore_index. For pairs, gather_with_grad() the samples."};
  }
  if (signs.loss == nullptr) {
    return {
        "The loss agrees, so backward itself depends on the split: through a hook, a custom "
        "function, or values that were gathered without their gradient.",
        "Use gather_with_grad(), and change .grad after backward() rather than within it."};
  }
  return {concat("The loss is not a mean over the samples' own terms: it takes negatives or a "
                 "statistic from the share, its weight is not what it is the mean over, or a "
                 "factor differs between the ranks",
                 is_first_step ? "." : ", such as one from a counter of samples."),
          concat(kGatherRemedy, " Leave the weight out of backward().",
                 is_first_step ? "" : " Count with replica.steps.")};
}

Explanation explain(const Signs& signs, bool is_first_step) {
  const Sign kind = signs.decisive->kind;
  if (kind == Sign::Schedule) {
    return {"The number or the order of the steps depends on the ranks.",
            "Loop over allstep's loader or sampler, and decide by replica.last_step.loss."};
  }
  if (kind == Sign::Weight) return explain_weight(is_first_step);
  if (signs.entry != nullptr && signs.entry == signs.shape && signs.entry->value > 1) {
    return {"The ranks have more data than one process: the batch size is taken for each rank's.",
            "Give allstep.DataLoader or allstep's sampler the global batch size."};
  }
  if (signs.layer != nullptr) return explain_layer(signs, is_first_step);
  if (signs.buffer != nullptr && contains(signs.buffer->name, "running_")) {
    return explain_batch_norm("A BatchNorm layer");
  }
  if (kind == Sign::Gradient) return explain_loss(signs, is_first_step);
  return {concat("Forward updates ", signs.decisive->name,
                 " from this rank's share, as a counter or a running statistic."),
          "all_reduce() the increment, or count with replica.steps."};
}

}  // namespace

std::string describe(const Observation& seen) {
  switch (seen.kind) {
    case Sign::Schedule:
      return "one process does not take this step";
    case Sign::Weight:
      return seen.detail.empty() ? concat(seen.name, " differs by ", percent(seen.value))
                                 : concat("the updates of ", seen.name, " differ by ",
                                          percent(seen.value), ": their norm is ", seen.detail);
    case Sign::Shape:
      return concat("on the ranks, ", seen.name, " has ", percent(seen.value),
                    " of one process's elements");
    case Sign::Count:
      return "the loss counts " + seen.detail;
    case Sign::Loss:
      return "the loss is " + seen.detail;
    case Sign::Factor:
      return concat("all gradients are ", std::setprecision(4), seen.value, " times one process's");
    case Sign::Gradient:
      return concat("the gradient of ", seen.name, " differs by ", percent(seen.value));
    case Sign::Attribute:
      return concat(seen.name, " is ", seen.detail);
    case Sign::Buffer:
      return concat("buffer ", seen.name, seen.detail.empty() ? " differs by " : " is ",
                    seen.detail.empty() ? percent(seen.value) : seen.detail);
    default:
      return concat(seen.name, " differs by ", percent(seen.value));
  }
}

std::string diagnose(const ObservedStep& step, bool is_first_step) {
  const Signs signs(step);
  const Observation* const decisive = signs.decisive;
  std::vector<const Observation*> shown{decisive};
  if (decisive->kind == Sign::Gradient || decisive->kind == Sign::Buffer) {
    shown = {signs.attribute, signs.shape,  signs.layer, signs.count,
             signs.loss,      signs.factor, decisive};
    if (signs.buffer != decisive) shown.push_back(signs.buffer);
    std::erase(shown, nullptr);
  }
  const Observation& header = step.seen.front();
  std::string text =
      concat("The difference begins in ", header.name, ", at ", header.detail, ":\n");
  for (const Observation* each : shown) {
    text += "  " + describe(*each);
    if (each == decisive && each->kind != Sign::Schedule) {
      text += concat(" (rounding in ", step.precision().name, " explains ",
                     percent(step.allowance(each->kind)), ")");
    }
    text += '\n';
  }
  const auto [cause, remedy] = explain(signs, is_first_step);
  return concat(text, "Likely cause: ", cause, "\nRemedy: ", remedy, '\n');
}

}  // namespace allstep::launcher
