#include "runtime/loss/reading.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/loss/reduction.h"

namespace allstep::detail {
namespace {

/// Bounds the recursion, and the paths through an expression that uses its parts again and again.
constexpr int kMostVisits = 20'000;
constexpr int kDeepestExpression = 4000;

/// Whether a tensor of one element is a loss, and not what a share of one has for its sample.
bool is_single_number(const GraphEdge& edge) {
  if (shape_of(edge).empty()) return true;
  if (elements_of(edge) != 1) return false;
  const Op op = op_of(edge);
  const bool is_linear = op == Op::Copy || op == Op::Add || op == Op::Multiply ||
                         op == Op::Divide || op == Op::Negate || op == Op::Stack;
  return is_linear && std::ranges::all_of(operands_of(edge), [](const GraphEdge& operand) {
           return !operand.is_valid() || is_single_number(operand);
         });
}

/// Whether the tensor is a stack of losses.
bool is_list_of_numbers(const GraphEdge& edge) {
  const Op op = op_of(edge);
  return (op == Op::Stack || op == Op::Cat) && elements_of(edge) == std::ssize(operands_of(edge)) &&
         std::ranges::all_of(operands_of(edge), [](const GraphEdge& operand) {
           return !operand.is_valid() || is_single_number(operand);
         });
}

/// The NllLoss under an Add, if that is how cross_entropy() has mixed it with label smoothing.
const GraphEdge* smoothed_loss(const GraphEdge& edge) {
  const auto operands = operands_of(edge);
  const auto is = [](const GraphEdge& at, Op op) { return at.is_valid() && op_of(at) == op; };
  if (operands.size() != 2 || !is(operands[0], Op::Multiply) || !is(operands[1], Op::Multiply)) {
    return nullptr;
  }
  const GraphEdge& loss = input_of(operands[0]);
  const GraphEdge* at = &input_of(operands[1]);
  if (is(*at, Op::Divide)) at = &input_of(*at);
  if (!is(loss, Op::Loss) || !has_class_targets(loss)) return nullptr;
  for (const Op op : {Op::Sum, Op::Lookup, Op::Negate, Op::Sum}) {
    if (!is(*at, op)) return nullptr;
    at = &input_of(*at);
  }
  if (is(*at, Op::Multiply)) at = &input_of(*at);  // By the class weights.
  return before_copies(*at) == before_copies(input_of(loss)) ? &loss : nullptr;
}

bool are_alike(const LossTerm& one, const LossTerm& other) {
  TermKey key = one.key;
  key.ordinal = other.key.ordinal;
  return key == other.key;
}

/// Alike but for their last operator, which a slice that happens to be whole changes.
bool are_related(const LossTerm& one, const LossTerm& other) {
  TermKey key = one.key;
  key.ordinal = other.key.ordinal;
  key.first_operator = other.key.first_operator;
  return key == other.key;
}

class LossReader {
 public:
  explicit LossReader(const ReadOptions& options) : options_(options), origins_(options) {}

  void read(const LabelledLoss& given, std::size_t index) {
    loss_ = index;
    label_ = given.label;
    first_term_ = reading_.terms.size();
    notes_.clear();
    if (!given.loss.defined() || (!given.weight && !given.loss.requires_grad())) return;
    const GraphEdge root = torch::autograd::impl::gradient_edge(given.loss);
    if (given.weight) {
      add_branch({}, root);
      add({.count = {*given.weight}, .size = *given.weight, .is_empty = *given.weight == 0}, {});
      return;
    }
    try {
      visit({}, root);
    } catch (const HiddenFromReading&) {
      refuse(false, "its graph keeps a size or a count from being read");
      scalings_.clear();
      shared_branch_.reset();
      depth_ = 0;
    }
    number_terms();
    doubt_penalties();
  }

  Reading finish() && {
    trust_counts_of_other_terms();
    // A gradient would be scaled twice on its way through both branches.
    for (const Branch& branch : reading_.branches) {
      if (std::ranges::find(under_branches_, branch.parent.function.get()) !=
          under_branches_.end()) {
        reading_.obstacles.push_back(
            {false, "a part is used both with and without a learnt factor", branch.loss});
        break;
      }
    }
    return std::move(reading_);
  }

 private:
  /// The edge of a parent that a node was reached by.
  struct Way {
    const GraphEdge* parent = nullptr;
    std::size_t operand = 0;
  };

  /// What else is known of a term of the current loss.
  struct Note {
    Approach approach;
    c10::SmallVector<double, 8> sizes;
    c10::SmallVector<double, 2> divisors;  ///< Of a penalty.
    /// The divisors that may be the length of a list of terms.
    c10::SmallVector<double, 2> list_divisors;
  };

  void refuse(bool is_not_linear, std::string what) {
    reading_.obstacles.push_back({is_not_linear, std::move(what), loss_});
  }

  void add_branch(Way way, const GraphEdge& edge) {
    if (shared_branch_) return;
    Branch branch{loss_, way.parent != nullptr ? *way.parent : GraphEdge(), way.operand, edge};
    for (const Scaling& scaling : scalings_) {
      if (scaling.on_device.defined()) {
        (scaling.divides ? branch.over : branch.times).push_back(scaling.on_device);
      } else {
        branch.scale *= scaling.divides ? 1 / scaling.number : scaling.number;
      }
    }
    reading_.branches.push_back(std::move(branch));
  }

  void add(LossTerm term, Note note) {
    term.key.label = label_;
    term.branch = shared_branch_.value_or(reading_.branches.size() - 1);
    for (const Scaling& scaling : scalings_) {
      if (!scaling.divides) continue;
      if (term.key.role == Role::Once) note.divisors.push_back(coefficient_in(scaling, options_));
      if (scaling.kind == Scaling::Kind::Tensor) continue;
      // 1 is also what a share of one is divided by, and a framework's number of micro-batches.
      if (scaling.number != 1 || scaling.kind == Scaling::Kind::Size) {
        note.list_divisors.push_back(scaling.number);
      }
    }
    reading_.terms.push_back(std::move(term));
    notes_.push_back(std::move(note));
  }

  void visit_operand(const GraphEdge& parent, std::size_t operand, const Scaling& scaling) {
    const GraphEdge& edge = operands_of(parent)[operand];
    // Times 0 is how a rank without a term keeps its parameters in the graph.
    const bool vanishes = !scaling.divides && scaling.number == 0 && !scaling.on_device.defined();
    if (!edge.is_valid() || vanishes) return;
    const bool scales = scaling.divides || scaling.number != 1 || scaling.on_device.defined() ||
                        scaling.kind != Scaling::Kind::Fraction;
    if (scales) scalings_.push_back(scaling);
    if (shared_branch_) under_branches_.push_back(parent.function.get());
    ++depth_;
    visit({&parent, operand}, edge);
    --depth_;
    if (scales) scalings_.pop_back();
  }

  void visit_input(const GraphEdge& parent, const Scaling& scaling) {
    visit_operand(parent, &input_of(parent) - operands_of(parent).data(), scaling);
  }

  /// Has all terms that `read` finds scaled together, at the edge.
  template <typename Read>
  void as_one_branch(Way way, const GraphEdge& edge, const Read& read) {
    add_branch(way, edge);
    const auto outer = shared_branch_;
    shared_branch_ = outer.value_or(reading_.branches.size() - 1);
    read();
    shared_branch_ = outer;
  }

  void visit(Way way, const GraphEdge& edge) {
    if (++visits_ > kMostVisits || depth_ > kDeepestExpression) throw HiddenFromReading();
    if (!shared_branch_ && origins_.is_of_parameters(edge)) {
      return as_one_branch(way, edge, [&] { visit(way, edge); });
    }
    const Op op = op_of(edge);
    const bool of_two = std::ranges::count_if(operands_of(edge), &GraphEdge::is_valid) == 2;
    if (op == Op::Add && !origins_.is_of_parameters(edge)) return visit_sum(way, edge);
    if (op == Op::Negate) return visit_input(edge, {.number = -1});
    if (op == Op::Copy || (op == Op::Stack && is_single_number(edge))) return visit_input(edge, {});
    if (op == Op::Multiply || op == Op::Divide || op == Op::Where) {
      if (const auto scaling = scaling_of(edge, options_)) return visit_input(edge, *scaling);
    }
    if (origins_.is_of_parameters(edge)) return add_shared_term(way, edge);
    if (of_two && (op == Op::Multiply || op == Op::Divide) && visit_learnt_factor(way, edge))
      return;
    if ((op == Op::Sum || op == Op::Mean) && visit_list(edge)) return;
    if (is_linear_reduction(edge)) return add_reduced_term(way, edge, edge);
    if (origins_.of(edge) == Origin::Gathered) return add_shared_term(way, edge);
    refuse_node(edge);
  }

  void visit_sum(Way way, const GraphEdge& edge) {
    if (const GraphEdge* loss = smoothed_loss(edge)) return add_reduced_term(way, edge, *loss);
    for (std::size_t operand = 0; operand < operands_of(edge).size(); ++operand) {
      visit_operand(edge, operand, {.number = sign_of(edge, operand)});
    }
  }

  // The factor's own gradient needs the terms weighed, so the branch is above the product.
  bool visit_learnt_factor(Way way, const GraphEdge& edge) {
    const auto operands = operands_of(edge);
    const bool is_second = origins_.is_of_parameters(operands[1]);
    if (!is_second && (op_of(edge) == Op::Divide || !origins_.is_of_parameters(operands[0]))) {
      return false;
    }
    as_one_branch(way, edge, [&] { visit_operand(edge, is_second ? 0 : 1, {}); });
    return true;
  }

  /// The sum or mean of one loss, or of a stack of them.
  bool visit_list(const GraphEdge& edge) {
    const GraphEdge& input = input_of(edge);
    const GraphEdge& list = before_copies(input);
    if (is_list_of_numbers(list)) {
      const Scaling share{true, Scaling::Kind::Size, static_cast<double>(elements_of(list))};
      for (std::size_t operand = 0; operand < operands_of(list).size(); ++operand) {
        visit_operand(list, operand, op_of(edge) == Op::Mean ? share : Scaling());
      }
      return true;
    }
    if (is_single_number(input)) visit_input(edge, {});
    return is_single_number(input);
  }

  void add_reduced_term(Way way, const GraphEdge& edge, const GraphEdge& reduction) {
    ReducedTerm read = read_reduction(reduction, scalings_, origins_, options_);
    if (read.term.key.origin == Origin::Gathered && read.term.key.role == Role::Sum) {
      return add_shared_term(way, edge);
    }
    if (read.obstacle) return refuse(read.obstacle->is_not_linear, std::move(read.obstacle->what));
    // A sum over gathered rows has the same divisor on all ranks, whatever that is.
    if (read.term.key.origin == Origin::Gathered) read.term.doubt = Doubt::None;
    if (op_of(reduction) == Op::Loss && op_of(before_copies(input_of(reduction))) == Op::Lookup) {
      of_selections_.push_back(reading_.terms.size());
    }
    add_branch(way, edge);
    add(std::move(read.term), {std::move(read.approach), std::move(read.sizes)});
  }

  void add_shared_term(Way way, const GraphEdge& edge) {
    LossTerm term{.key = {.role = Role::Once, .origin = origins_.of(edge)}, .is_plain = false};
    for (const Scaling& scaling : scalings_) {
      const double number = coefficient_in(scaling, options_);
      term.coefficient *= scaling.divides ? 1 / number : number;
    }
    add_branch(way, edge);
    add(std::move(term), {});
  }

  void refuse_node(const GraphEdge& edge) {
    const Op op = op_of(edge);
    const std::string name = name_of(edge);
    if (op == Op::Custom)
      return refuse(false, concat("the graph does not show what ", name, " does"));
    const bool is_of_numbers = op != Op::Leaf && is_single_number(input_of(edge));
    if (op == Op::Norm || op == Op::Statistic || (is_of_numbers && op != Op::Where)) {
      return refuse(true, concat(name, " is not linear in what the samples add up to"));
    }
    refuse(false, concat("it ends in ", name, ", which is neither a mean nor a sum"));
  }

  void number_terms() {
    const std::span terms = std::span(reading_.terms).subspan(first_term_);
    for (std::size_t index = 0; index < terms.size(); ++index) {
      LossTerm& term = terms[index];
      if (term.key.role == Role::Once) continue;
      for (std::size_t other = 0; other < terms.size(); ++other) {
        if (other == index || !are_alike(terms[other], term)) continue;
        ++term.alike;
        if (other < index) ++term.key.ordinal;
      }
      if (!doubt_loop(terms, index, are_related)) doubt_loop(terms, index, are_alike);
    }
  }

  /// Sees whether a term and those like it may come from a loop over samples. Returns whether the
  /// loss averages them.
  bool doubt_loop(std::span<LossTerm> terms, std::size_t index,
                  bool (*is_like)(const LossTerm&, const LossTerm&)) {
    LossTerm& term = terms[index];
    int in_loop = 0;
    bool is_apart = notes_[index].approach.picks_rows;
    for (std::size_t other = 0; other < terms.size(); ++other) {
      if (!is_like(terms[other], term)) continue;
      ++in_loop;
      is_apart = is_apart || notes_[other].approach.last_layer != notes_[index].approach.last_layer;
    }
    const bool is_averaged = std::ranges::count(notes_[index].list_divisors, in_loop) > 0;
    if (!is_averaged || (in_loop > 1 && !is_apart)) return false;
    const bool has_other_count = std::ranges::any_of(terms, [&](const LossTerm& other) {
      return is_like(other, term) && count_of(other) != count_of(term);
    });
    term.is_plain = false;
    // A sum over a sample, averaged over the samples, is a mean with no count in the graph.
    if (term.key.role == Role::Sum) {
      refuse(false, "it averages sums, which may be one for each sample");
    } else if (in_loop > 1 ? has_other_count : term.size != 1) {
      term.doubt = Doubt::Loop;
      term.evidence = count_of(term);
    }
    return true;
  }

  double count_of(const LossTerm& term) const {
    const bool fetches = term.count.on_device.defined() && options_.fetch_coefficients;
    return fetches ? term.count.on_device.item<double>() : term.size;
  }

  // In one process, a penalty that is divided by the size of the share would be by the batch's.
  void doubt_penalties() {
    for (std::size_t index = 0; index < notes_.size(); ++index) {
      LossTerm& term = reading_.terms[first_term_ + index];
      for (const double divisor : notes_[index].divisors) {
        if (term.key.role != Role::Once || divisor == 1) continue;
        term.has_size_as_factor =
            term.has_size_as_factor || std::ranges::any_of(notes_, [&](const Note& note) {
              return std::ranges::count(note.sizes, divisor) > 0;
            });
      }
    }
  }

  // A detector sums its box loss over the positives alone, and divides that by the number of all
  // boxes that it has sampled. Its class loss is the mean over those, and so shows the count.
  void trust_counts_of_other_terms() {
    for (const std::size_t index : of_selections_) {
      LossTerm& term = reading_.terms[index];
      const auto shows_count = [&](const LossTerm& other) {
        return other.key.role == Role::Mean && !other.key.has_weight() &&
               other.doubt == Doubt::None && other.size == term.size;
      };
      if (term.doubt == Doubt::Divisor && std::ranges::any_of(reading_.terms, shows_count)) {
        term.doubt = Doubt::None;
      }
    }
  }

  const ReadOptions& options_;
  OriginFinder origins_;
  Reading reading_;
  std::vector<const void*> under_branches_;
  std::vector<std::size_t> of_selections_;  ///< torch's losses over items picked by indices.
  int visits_ = 0;

  std::size_t loss_ = 0;
  std::int64_t label_ = 0;
  std::size_t first_term_ = 0;
  c10::SmallVector<Note, 1> notes_;
  Scalings scalings_;
  std::optional<std::size_t> shared_branch_;
  int depth_ = 0;
};

}  // namespace

Reading read_losses(std::span<const LabelledLoss> losses, const ReadOptions& options) {
  LossReader reader(options);
  for (std::size_t index = 0; index < losses.size(); ++index) reader.read(losses[index], index);
  return std::move(reader).finish();
}

}  // namespace allstep::detail
