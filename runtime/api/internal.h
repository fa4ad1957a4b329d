#pragma once

// All of the runtime's private headers that the trainer and the binding may use. Whatever is not
// reached from here can change without touching them.

// IWYU pragma: begin_exports
#include "runtime/api/wait_meter.h"
#include "runtime/base/change_tensors.h"
#include "runtime/base/fingerprint.h"
#include "runtime/bootstrap/environment.h"
#include "runtime/bootstrap/foreign_groups.h"
#include "runtime/bootstrap/member.h"
#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/comm/answers.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/device_timer.h"
#include "runtime/comm/tensor_buffer.h"
#include "runtime/data/default_seed.h"
#include "runtime/data/epoch_iterator.h"
#include "runtime/data/epoch_order.h"
#include "runtime/data/partitioner.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/elastic/admission.h"
#include "runtime/nn/batch_norm.h"
#include "runtime/nn/module_norms.h"
#include "runtime/nn/replica_norms.h"
#include "runtime/objects/run_on_all.h"
#include "runtime/optim/optimizer_state.h"
#include "runtime/replica/buffer_sync.h"
#include "runtime/replica/forward_backward.h"
#include "runtime/replica/out_of_memory.h"
#include "runtime/replica/replica_state.h"
#include "runtime/verify/verifier.h"
// IWYU pragma: end_exports
