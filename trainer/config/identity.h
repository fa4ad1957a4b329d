#pragma once

#include <map>
#include <string>
#include <vector>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// The keys that shape a job's result, each with its value as text. A checkpoint holds one.
using Identity = std::map<std::string, std::string>;

/// `data` and `init` are fingerprints of the data set and of model.init, which stand in for their
/// paths: a job can be moved. `init` is empty if that file is gone, which is no reason to refuse.
Identity identify(Config config, const std::string& data, const std::string& init);

/// Throws an InputError, naming the key, unless `now` may continue the job that `saved` describes.
/// Returns a sentence for each change that is allowed.
std::vector<std::string> check_resumable(Config config, const Identity& saved, const Identity& now);

}  // namespace allstep::trainer
