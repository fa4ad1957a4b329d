#include "common/verification.h"

#include <array>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "common/host.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

constexpr const char* kObservationsFile = "observations";

}  // namespace

std::string Trial::to_text() const {
  return concat(static_cast<int>(role), ' ', ranks, ' ', steps, ' ', folder);
}

std::optional<Trial> Trial::from_environment() {
  const std::optional<std::string> text = environment_variable(kTrialVariable);
  if (!text) return std::nullopt;
  Trial trial;
  unsigned role = 0;
  std::istringstream fields(*text);
  if (!(fields >> role >> trial.ranks >> trial.steps >> trial.folder) ||
      role > static_cast<unsigned>(Role::Control)) {
    throw Error(concat(kTrialVariable, " is for allstep verify to set: unset it"));
  }
  trial.role = static_cast<Role>(role);
  return trial;
}

Path Trial::own_folder() const {
  constexpr std::array kNames{"reference", "uneven", "even", "control"};
  return folder / kNames.at(static_cast<std::size_t>(role));
}

Path Trial::record_of(int step) const { return folder / concat("step-", step, ".safetensors"); }

void Trial::report(const std::vector<Observation>& observations) const {
  std::ostringstream lines;
  for (const Observation& each : observations) {
    // A stream cannot read NaN or infinity back.
    lines << static_cast<int>(each.kind) << ' ' << (std::isfinite(each.value) ? each.value : 1e300)
          << ' ' << std::quoted(each.name) << ' ' << std::quoted(each.detail) << '\n';
  }
  File::append(own_folder() / kObservationsFile).write(lines.str());
}

std::vector<Observation> Trial::reported() const {
  std::ifstream lines(own_folder() / kObservationsFile);
  std::vector<Observation> all;
  Observation next;
  for (int kind = 0;
       lines >> kind >> next.value >> std::quoted(next.name) >> std::quoted(next.detail);) {
    next.kind = static_cast<Observation::Kind>(kind);
    all.push_back(next);
  }
  return all;
}

}  // namespace allstep::detail
