#pragma once

#include <array>
#include <map>
#include <string>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// Keys that may name a file, but are no paths. A resolved config has them as they were written, so
/// the folder that they start at is kept beside it.
inline constexpr std::array kKeysWithFolders{"model.python", "data.tokenizer"};

/// What is kept of the job that trained a model, so that it is evaluated as it was trained.
struct TrainedJob {
  std::string config;                   ///< The resolved config, as TOML.
  std::string data;                     ///< The task's fingerprint.
  Path file;                            ///< Where this was found.
  std::string weights;                  ///< The checksum of the model's tensors, if it is known.
  std::map<std::string, Path> folders;  ///< Of those kKeysWithFolders that are set, if known.

  /// A config, with all else in comments.
  std::string to_toml() const;
  static TrainedJob load(const Path& file);
};

/// Resolves `document` with the keys that it leaves out taken from `trained`, as far as they shape
/// the model or what it is fed. Throws an InputError about such a key that contradicts it.
Config resolve_as_trained(Document document, const TrainedJob& trained, bool custom_task);

}  // namespace allstep::trainer
