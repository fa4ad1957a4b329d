#pragma once

#include <string>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// What is kept of the job that trained a model, so that it is evaluated as it was trained.
struct TrainedJob {
  std::string config;   ///< The resolved config, as TOML.
  std::string data;     ///< The task's fingerprint.
  Path file;            ///< Where this was found.
  std::string weights;  ///< The checksum of the model's tensors, if it is known.

  /// A config, with the fingerprint and the checksum in comments.
  std::string to_toml() const;
  static TrainedJob load(const Path& file);
};

/// Resolves `document` with the keys that it leaves out taken from `trained`, as far as they shape
/// the model or what it is fed. Throws an InputError about such a key that contradicts it.
Config resolve_as_trained(Document document, const TrainedJob& trained, bool custom_task);

}  // namespace allstep::trainer
