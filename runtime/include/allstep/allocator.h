#pragma once

namespace allstep {

/// Makes this process keep the memory that one step frees for the next, instead of returning it to
/// the kernel and faulting it in again. It holds for the rest of the process, so the library
/// never does it unasked. Call it before building the model.
void tune_allocator();

}  // namespace allstep
