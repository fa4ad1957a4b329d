#include "collectives/nccl/last_resort.h"

#include <cstdio>
#include <cstdlib>
#include <future>

#include "collectives/diagnosis.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail::nccl {

void finish_or_exit(const std::function<void()>& action, Seconds limit,
                    const std::function<std::string(Seconds waited)>& describe) {
  constexpr Seconds kBetweenLooks{0.1};
  const auto give_up = [&](Seconds waited) {
    std::fputs(concat("allstep: error: the process exits, since ", describe(waited), '\n').c_str(),
               stderr);
    std::_Exit(EXIT_FAILURE);  // Destructors would wait for the GPU too.
  };
  std::future<void> done = std::async(std::launch::async, action);
  for (Deadline deadline(limit); done.wait_for(kBetweenLooks) != std::future_status::ready;) {
    deadline.check([&](Seconds waited) { warn(describe(waited)); }, give_up);
  }
  done.get();
}

}  // namespace allstep::detail::nccl
