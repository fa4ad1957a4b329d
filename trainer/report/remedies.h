#pragma once

#include "common/waiting.h"

namespace allstep::trainer {

inline constexpr detail::Waiting::Remedies kConfigRemedies{
    .more_loaders = "data.threads",
    .turn_balance_on = "Set distributed.balance = true",
    .balance = "distributed.balance",
    .batch_size = "train.batch_size",
    .narrow_wire = "distributed.wire = \"bfloat16\""};

}  // namespace allstep::trainer
