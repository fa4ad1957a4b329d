#include "trainer/loop/agreement.h"

#include <allstep/gather.h>

#include "runtime/api/internal.h"
#include "trainer/tasks/foreign.h"

namespace allstep::trainer {

void run_on_all(const Group& group, const std::function<void()>& action) {
  const int id = group.state().global_rank(group.rank());
  Value problem;
  try {
    action();
  } catch (const SharedError&) {
    throw;
  } catch (const PeerError&) {
    throw;
  } catch (const MismatchError&) {
    throw;
  } catch (const CodeError& error) {
    problem = Tuple{concat("rank ", id, ": ", error.what()), detail::kUsageCode};
  } catch (const Error& error) {
    problem = Tuple{error.what(), detail::kUsageCode};
  } catch (const std::exception& error) {
    problem = Tuple{concat("rank ", id, ": ", message_of(error)), detail::kFailedCode};
  }
  const auto shared = [](const Value& found) {
    return SharedError(found[std::size_t{0}].as<std::string>(), found[1].as<std::int64_t>());
  };
  std::optional<detail::RankFailure> first;
  try {
    first = detail::first_failure(group, problem, "trainer: any problem");
  } catch (const Error&) {
    // The others are not there to hear it, which must not hide the cause.
    if (problem.is_none()) throw;
    throw Error(shared(problem).what());
  }
  if (first) throw shared(first->problem);
}

void run_on_rank_zero(const Group& group, const std::function<void()>& action) {
  run_on_all(group, [&] {
    if (group.rank() == 0) action();
  });
}

std::vector<std::string> gather_texts(const Group& group, const std::vector<std::string>& mine) {
  run_on_all(group, [] {});  // Meets the ranks that failed on their way here.
  std::vector<std::string> all;
  for (const Value& texts : gather_each(group, List(mine.begin(), mine.end()))) {
    for (const Value& text : texts.as<List>()) all.push_back(text.as<std::string>());
  }
  return all;
}

void require_same(const Group& group, const ComparedKeys& mine) {
  run_on_all(group, [] {});  // Meets the ranks that could not read their config.
  std::vector<ComparedKeys> of_ranks;
  for (const Value& theirs : gather_each(group, Dict(mine.begin(), mine.end()))) {
    ComparedKeys& values = of_ranks.emplace_back();
    for (const auto& [key, value] : theirs.as<Dict>()) values[key] = value.as<std::string>();
  }
  if (const std::string text = describe_differences(of_ranks, group.state().host().members().ids());
      !text.empty()) {
    throw SharedError(text);
  }
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace allstep::trainer
