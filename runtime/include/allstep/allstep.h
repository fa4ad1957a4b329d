#pragma once

// All of the library. The single headers compile faster.

#include <allstep/allocator.h>
#include <allstep/autocast.h>
#include <allstep/checkpoints.h>
#include <allstep/collate.h>
#include <allstep/data_loader.h>
#include <allstep/gather.h>
#include <allstep/group.h>
#include <allstep/metrics.h>
#include <allstep/optimizers.h>
#include <allstep/replica.h>
#include <allstep/safetensors.h>
#include <allstep/sampler.h>
#include <allstep/stop_signal.h>
#include <allstep/sync_batch_norm.h>
#include <allstep/trace.h>
