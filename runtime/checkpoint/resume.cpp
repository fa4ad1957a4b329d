#include "runtime/checkpoint/resume.h"

#include <allstep/gather.h>

#include <algorithm>
#include <iterator>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/objects/run_on_all.h"

namespace allstep::detail {
namespace {

/// Collective. Returns the damage that any rank finds, or "".
std::string open_checkpoint(const Group& group, const Path& folder,
                            std::optional<CheckpointReader>& stored, const Call& call) {
  std::string damage;
  run_on_all(group, call, [&] {
    if (std::filesystem::is_symlink(folder) && !std::filesystem::exists(folder)) {
      throw Error(concat("the checkpoint ", folder.string(), " is a link to ",
                         std::filesystem::read_symlink(folder).string(),
                         ", which is not there: bring that back, or delete the link"));
    }
    try {
      stored.emplace(folder, group.rank(), group.size());
    } catch (const NewerFormat&) {
      throw;
    } catch (const Unavailable&) {
      throw;
    } catch (const Error& error) {
      damage = error.what();
    }
  });
  damage = first_problem(group, damage, call);
  return damage.empty() ? stored->meet(group, call) : damage;
}

}  // namespace

std::optional<std::int64_t> resume_latest(const Group& group, const Directory& directory,
                                          const std::function<void(CheckpointReader&)>& restore,
                                          const Call& call) {
  List steps;
  run_on_rank_zero(group, call,
                   [&] { std::ranges::copy(directory.steps(), std::back_inserter(steps)); });
  steps = broadcast(group, steps, 0, call).as<List>();

  std::vector<std::string> problems;
  for (const Value& step : steps) {
    std::optional<CheckpointReader> stored;
    const std::string problem =
        open_checkpoint(group, directory.folder(step.as<std::int64_t>()), stored, call);
    if (!problem.empty()) {
      problems.push_back(problem);
      continue;
    }
    restore(*stored);
    // Left in place, the damaged ones would count among the latest, and push sound ones out.
    run_on_rank_zero(group, call, [&] {
      for (std::size_t index = 0; index < problems.size(); ++index) {
        warn(concat("a checkpoint is damaged, so the job resumes from step ", stored->step(), ": ",
                    problems[index]));
        directory.set_aside(steps[index].as<std::int64_t>());
      }
    });
    return stored->step();
  }
  if (problems.empty()) return std::nullopt;
  throw Error(concat("all checkpoints in ", directory.path().string(), " are damaged:\n  ",
                     join(problems, "\n  ")));
}

}  // namespace allstep::detail
