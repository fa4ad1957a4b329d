#include "runtime/elastic/admission.h"

#include <allstep/gather.h>
#include <allstep/replica.h>
#include <allstep/sampler.h>

#include <limits>

#include "common/checksum.h"
#include "common/hash.h"
#include "common/text.h"
#include "common/wire.h"
#include "common/worker_variables.h"
#include "runtime/base/fingerprint.h"
#include "runtime/comm/answers.h"
#include "runtime/objects/message.h"
#include "runtime/objects/run_on_all.h"
#include "runtime/objects/shared_settings.h"
#include "runtime/replica/replica_state.h"

namespace allstep::detail {
namespace {

constexpr const char* kDescriptionName = ".job";
constexpr std::size_t kMostDifferencesShown = 8;

std::string launch_id() { return environment_variable(kLaunchVariable).value_or(""); }

/// Nothing unless this launcher's job has written the file.
std::optional<Dict> read_description(const Path& file) {
  const std::string bytes = try_read_file(file, std::numeric_limits<int>::max()).value_or("");
  wire::Reader reader(bytes);
  const std::string_view writer = reader.view();
  const std::string_view facts = reader.view();
  if (!reader.ok() || writer != launch_id()) return std::nullopt;
  return from_bytes(facts).as<Dict>();
}

/// Of the file that the process runs, even if another has taken its name.
std::string describe_executable() {
  return concat("a file with the checksum ", std::hex,
                checksum(MappedFile("/proc/self/exe").bytes()));
}

}  // namespace

Admission& Admission::of(const Group& group) { return group.state().attachments.get<Admission>(); }

void Admission::describe(const Group& group, const Dict& facts) {
  if (!group.state().is_elastic() || !Answers::of(group.state()).is_open()) return;
  for (const auto& [subject, value] : facts) of(group).facts_[subject] = value;
}

void Admission::describe_tracked(const Group& group, const std::string& name, Stateful& object) {
  if (!group.state().is_elastic()) return;
  Dict facts;
  const auto add = [&](const std::string& part, const auto& value) {
    facts.emplace_back(concat(part, " of \"", name, '"'), concat(value));
  };
  if (const auto* replica = dynamic_cast<const Replica*>(&object)) {
    const Parameters& parameters = replica->state()->model.parameters();
    std::uint64_t names = 0;
    for (int index = 0; index < parameters.count(); ++index) {
      add("the parameter " + parameters.name(index), show(parameters.tensor(index)));
      names = stable_hash(parameters.name(index), names);
    }
    add("the list of parameters",
        concat(parameters.count(), " names with the checksum ", std::hex, names));
  } else if (const auto* sampler = dynamic_cast<const DistributedSampler*>(&object)) {
    const Value state = sampler->state();
    for (const auto& [key, value] : state["settings"].as<Dict>()) {
      if (key != "seed") add("the " + key, show(value));  // A default seed comes with the state.
    }
  }
  describe(group, facts);
}

void Admission::enter(const Group& group, const Path& directory, const Call& call) {
  Comm& comm = group.state();
  Answers& answers = Answers::of(comm);
  if (!answers.is_open()) return;
  const Answers::Caller caller(comm, Answers::Caller::Library);
  const Path file = directory / kDescriptionName;
  facts_["the program"] = describe_executable();
  if (comm.is_joining()) {
    answers.await_job();
    const std::optional<Dict> jobs = read_description(file);
    const std::string differences =
        jobs ? differences_from(*jobs)
             : concat("\n  ", directory.string(), " is not the job's checkpoint directory");
    if (!differences.empty()) comm.membership().turn_away(differences);
  } else {
    const Dict agreed = agreed_facts(group, call);
    run_on_rank_zero(group, call, [&] {
      const std::string differences = differences_from(read_description(file).value_or(Dict()));
      if (!differences.empty()) {
        throw Error(concat("the ranks were restarted, and now differ from the job:", differences,
                           "\nTo go on with that change, give the command again."));
      }
      replace_file(file, [&](OutputFile& output) {
        output.write(wire::pack(launch_id(), to_bytes(agreed)));
      });
      answers.publish();
    });
  }
  answers.close();
  facts_.clear();
}

// Hosts may differ in some things, such as their builds, and then a joiner may too.
Dict Admission::agreed_facts(const Group& group, const Call& call) const {
  Dict facts = broadcast(group, Dict(facts_.begin(), facts_.end()), 0, call).as<Dict>();
  std::vector<std::uint8_t> differs;
  for (const auto& [subject, value] : facts) differs.push_back(has_other(subject, value) ? 1 : 0);
  differs = group.state().reduce(std::move(differs), ReduceOp::Max, call);
  Dict agreed;
  for (std::size_t index = 0; index < facts.size(); ++index) {
    if (differs[index] == 0) agreed.push_back(std::move(facts[index]));
  }
  return agreed;
}

bool Admission::has_other(const std::string& subject, const Value& theirs) const {
  const auto own = facts_.find(subject);
  if (own == facts_.end()) return false;
  if (theirs.is<List>() && own->second.is<List>()) {
    return many_items_differ(own->second.as<List>(), theirs.as<List>());
  }
  return fingerprint(own->second) != fingerprint(theirs);
}

std::string Admission::differences_from(const Dict& jobs) const {
  std::vector<std::string> lines;
  for (const auto& [subject, value] : jobs) {
    if (!has_other(subject, value)) continue;
    const Value& own = facts_.at(subject);
    lines.push_back(own.is<List>() || value.is<List>()
                        ? concat("\n  ", subject, " has other values")
                        : concat("\n  ", subject, " is ", own.as<std::string>(), ", not ",
                                 value.as<std::string>()));
  }
  if (lines.size() <= kMostDifferencesShown) return join(lines, "");
  const std::size_t more = lines.size() - kMostDifferencesShown;
  lines.resize(kMostDifferencesShown);
  return concat(join(lines, ""), "\n  and ", more, " more");
}

}  // namespace allstep::detail
