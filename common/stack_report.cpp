#include "common/stack_report.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/stack_protocol.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostStacksShown = 32;
constexpr std::size_t kMostRunsOfRanks = 32;

struct SharedStack {
  std::string_view paragraph;
  bool is_side_thread = true;
  std::vector<int> ranks;
};

/// "rank 1" or "ranks 0, 2-7".
std::string name_runs_of_ranks(const std::vector<int>& ranks) {
  Words runs;
  for (auto first = ranks.begin(); first != ranks.end();) {
    if (runs.size() == kMostRunsOfRanks) {
      runs.push_back(concat("and ", ranks.end() - first, " more"));
      break;
    }
    auto end = first + 1;
    while (end != ranks.end() && *end - 1 == end[-1]) ++end;
    if (end - first < 3) end = first + 1;
    runs.push_back(end - first == 1 ? concat(*first) : concat(*first, '-', end[-1]));
    first = end;
  }
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(runs));
}

/// The ranks' main threads come first, and among those the rarest, which is the likeliest cause.
std::vector<SharedStack> shared_stacks(const std::map<int, std::string>& stacks_by_rank) {
  std::vector<SharedStack> shared;
  std::map<std::string_view, std::size_t> places;
  for (const auto& [rank, text] : stacks_by_rank) {
    for (std::size_t begin = 0; begin < text.size();) {
      const std::size_t end = std::min(text.find("\n\n", begin), text.size());
      const auto paragraph = std::string_view(text).substr(begin, end - begin);
      const auto [place, is_new] = places.try_emplace(paragraph, shared.size());
      SharedStack& stack =
          is_new ? shared.emplace_back(SharedStack{paragraph}) : shared[place->second];
      if (begin == 0) stack.is_side_thread = false;
      if (is_new || stack.ranks.back() != rank) stack.ranks.push_back(rank);
      begin = end + 2;
    }
  }
  std::ranges::stable_sort(shared, {}, [](const SharedStack& stack) {
    return std::pair(stack.is_side_thread, stack.ranks.size());
  });
  return shared;
}

std::string show_stack(const SharedStack& stack) {
  const std::size_t title_end = std::min(stack.paragraph.find('\n'), stack.paragraph.size());
  const std::string frames(stack.paragraph.substr(title_end));
  return concat("\n  ", name_runs_of_ranks(stack.ranks), ", ", stack.paragraph.substr(0, title_end),
                ':', replace_all(frames, "\n", "\n    "))
      .substr(0, kLongestStacks);
}

}  // namespace

Words merge_stacks(const std::string& heading, const std::map<int, std::string>& stacks_by_rank) {
  const std::vector<SharedStack> shared = shared_stacks(stacks_by_rank);
  if (shared.empty()) return {};
  Words pieces{heading + "; innermost call first:"};
  for (const SharedStack& stack :
       std::span(shared).first(std::min(shared.size(), kMostStacksShown))) {
    const std::string text = show_stack(stack);
    if (&stack != shared.data() && pieces.back().size() + text.size() > kLongestStacks)
      pieces.emplace_back("more stacks:");
    pieces.back() += text;
  }
  if (shared.size() > kMostStacksShown)
    pieces.back() += concat("\n  and ", shared.size() - kMostStacksShown, " other stacks");
  return pieces;
}

}  // namespace allstep::detail
