#include "trainer/config/identity.h"

#include "trainer/config/keys.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr const char* kUnset = "unset";

std::string value_in(const Identity& identity, const std::string& key) {
  const auto found = identity.find(key);
  return found == identity.end() ? kUnset : found->second;
}

}  // namespace

Identity identify(Config config, const std::string& data, const std::string& init) {
  Identity identity{{"data.path", data}, {"model.init", config.model.init.empty() ? kUnset : init}};
  for (const Key& key : keys_of(config)) {
    const std::optional<Literal> value = key.value();
    if (key.on_resume != OnResume::Free) identity[key.name] = value ? value->to_toml() : kUnset;
  }
  for (const auto& [name, entry] : config.document.entries()) {
    if (name.starts_with("task.") && name != "task.program") identity[name] = entry.value.to_toml();
  }
  return identity;
}

std::vector<std::string> check_resumable(Config config, const Identity& saved,
                                         const Identity& now) {
  const auto refuse_change = [&](const std::string& key, const std::string& subject) {
    refuse(config.document.origin(key), ": ", subject, " ", value_in(now, key), ", but the job in ",
           short_path(config.output.dir), " began with ", value_in(saved, key),
           ".\nChange it back to go on, choose another output.dir, or start over with --restart.");
  };
  const auto changed = [&](const std::string& key) {
    const std::string before = value_in(saved, key);
    // The checkpoint's release may have escaped the same string in another way.
    const bool is_respelt =
        detail::contains(before, "\"") && Literal::parse(before).to_toml() == value_in(now, key);
    return before != value_in(now, key) && !is_respelt;
  };

  std::vector<std::string> notes;
  for (const Key& key : keys_of(config)) {
    // A key that the checkpoint lacks came with a later release.
    if (key.on_resume == OnResume::Free || !saved.contains(key.name) || !changed(key.name))
      continue;
    if (key.on_resume == OnResume::Fixed) refuse_change(key.name, key.name + " is");
    notes.push_back(concat(key.name, " changed from ", value_in(saved, key.name), " to ",
                           value_in(now, key.name)));
  }
  for (const Identity* side : {&saved, &now}) {
    for (const auto& [name, value] : *side) {
      if (name.starts_with("task.") && changed(name)) refuse_change(name, name + " is");
    }
  }
  if (changed("data.path")) {
    refuse_change("data.path", config.custom ? "the task's data is" : "data.path holds");
  }
  // The first release took no fingerprint of a folder.
  if (changed("model.init") && !value_in(now, "model.init").empty() &&
      !value_in(saved, "model.init").empty()) {
    refuse_change("model.init", "model.init is");
  }
  return notes;
}

}  // namespace allstep::trainer
