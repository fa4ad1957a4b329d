#pragma once

#include "trainer/config/identity.h"
#include "trainer/loop/job.h"

// Which job this is, and whether it goes on from the one in output.dir.
namespace allstep::trainer {

/// Collective. Refuses ranks that see different data or initial weights.
Identity identify_job(const TrainerJob& job);

/// Collective. A name for each command that has started one of the ranks, which stays the same
/// when it starts them again. None if the launcher gives no such name.
std::vector<std::string> launches_of(const Group& group);

/// Collective. --restart holds until it has been carried out once: a launcher starts failed workers
/// again with the same flags, and those should resume.
bool starts_over(const TrainerJob& job);

}  // namespace allstep::trainer
