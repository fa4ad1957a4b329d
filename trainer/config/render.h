#pragma once

#include <map>
#include <string>
#include <vector>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// The job as a config file, with every default written out and every path absolute.
std::string render_resolved(Config config);
/// The same keys as one JSON object, by their dotted names.
std::string render_json(Config config);

/// A commented config for a kind of job, to be saved as `file`. `assignments` are as for --set.
/// A table's job has no fixed keys: `suggested` has them, as TOML.
std::string render_template(const std::string& kind, const Path& file,
                            const std::vector<std::string>& assignments,
                            const std::string& suggested = "");
std::vector<std::string> template_kinds();

/// The reference in docs/config.md: a Markdown table for each section.
std::string render_reference();

}  // namespace allstep::trainer
