#include "collectives/store_gather.h"

#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail {

std::vector<std::string> exchange_values(Store& store, int rank, int size, const std::string& key,
                                         const std::string& value) {
  if (size == 1) return {value};
  std::string all;
  if (rank == 0) {
    all = wire::pack(value);
    for (int peer = 1; peer < size; ++peer) {
      wire::append(all, store.get(concat(kForRankZero, key, '/', peer), peer));
    }
    store.set(key, all);
  } else {
    store.set(concat(kForRankZero, key, '/', rank), value);
    all = store.get(key, 0);
  }
  wire::Reader reader(all);
  std::vector<std::string> values(size);
  for (std::string& each : values) each = reader.text();
  return values;
}

}  // namespace allstep::detail
