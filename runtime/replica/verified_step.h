#pragma once

#include <allstep/call.h>
#include <allstep/error.h>

#include <vector>

#include "runtime/replica/micro_batch.h"

// What a replica tells the Verifier. These do nothing unless `allstep verify` runs the program.
namespace allstep::detail {

struct ReplicaState;

void verify_new_replica(ReplicaState& replica);
void verify_micro_batch(const MicroBatch& micro_batch);
/// Collective, once the gradients of the `used` parameters are published. Replaces them with the
/// reference's, and ends the process after the last step.
void verify_step(ReplicaState& replica, const std::vector<int>& used, bool applies,
                 const Call& call);
/// For an error with which allstep itself stops a step.
void verify_refusal(const Error& error);

}  // namespace allstep::detail
