#include "collectives/communicator.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <new>

#include "collectives/stacks/reporter.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

struct TypeInfo {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<TypeInfo, 8> kTypes{{{"float32", 4},
                                          {"float64", 8},
                                          {"float16", 2},
                                          {"bfloat16", 2},
                                          {"int8", 1},
                                          {"uint8", 1},
                                          {"int32", 4},
                                          {"int64", 8}}};
constexpr std::array kOperations{"all_reduce",     "broadcast", "all_gather",
                                 "reduce_scatter", "barrier",   "all_to_all"};
constexpr std::array kReduceOps{"sum", "min", "max"};

}  // namespace

std::size_t size_of(DataType type) { return kTypes[static_cast<int>(type)].size; }
std::string_view name_of(DataType type) { return kTypes[static_cast<int>(type)].name; }

std::uint64_t Collective::signature() const {
  const std::uint64_t kind =
      static_cast<std::uint64_t>(operation) | static_cast<std::uint64_t>(buffer.type) << 8 |
      static_cast<std::uint64_t>(op) << 16 | static_cast<std::uint64_t>(buffer.averaged) << 23 |
      static_cast<std::uint64_t>(root) << 24;
  return mix(mix(stable_hash(call.label, sequence), kind), buffer.count);
}

std::string Collective::describe() const {
  std::string text = concat('#', sequence, ' ', kOperations[static_cast<int>(operation)]);
  if (operation == Operation::AllReduce || operation == Operation::ReduceScatter) {
    text += concat('(', kReduceOps[static_cast<int>(op)], ')');
  }
  if (operation == Operation::Broadcast) text += concat("(root ", root, ')');
  if (operation != Operation::Barrier) {
    text += concat(" of ", buffer.count, ' ', name_of(buffer.type));
  }
  if (!call.label.empty())
    text += concat(" \"", call.label, call.in_model ? " in the model\"" : "\"");
  return concat(text, " at ", call.place());
}

Communicator::Communicator(Members members, Seconds timeout) : members_(std::move(members)) {
  if (rank() < 0 || rank() >= size()) {
    throw Error(concat("there is no rank ", rank(), " among ", size()));
  }
  Communicator::set_timeout(timeout);
}

void Communicator::set_timeout(Seconds timeout) {
  if (!(timeout.count() > 0)) throw Error("the timeout must be a positive number of seconds");
  timeout_ = timeout;
}

WorkPtr Communicator::all_reduce(Buffer buffer, ReduceOp op, Call call) {
  return submit({Operation::AllReduce, std::move(buffer), op, 0, std::move(call)});
}

WorkPtr Communicator::broadcast(Buffer buffer, int root, Call call) {
  return submit({Operation::Broadcast, std::move(buffer), ReduceOp::Sum, root, std::move(call)});
}

WorkPtr Communicator::all_gather(Buffer buffer, Call call) {
  return submit({Operation::AllGather, std::move(buffer), ReduceOp::Sum, 0, std::move(call)});
}

WorkPtr Communicator::gather(Buffer buffer, int root, std::vector<std::size_t> filled, Call call) {
  if (std::ssize(filled) != size() || std::ranges::max(filled) > buffer.bytes() / size()) {
    throw Error(concat("the gather at ", call.place(), " needs a length within each rank's part"));
  }
  Collective collective{Operation::AllGather, std::move(buffer), ReduceOp::Sum, root,
                        std::move(call)};
  collective.filled = std::move(filled);
  return submit(std::move(collective));
}

WorkPtr Communicator::reduce_scatter(Buffer buffer, ReduceOp op, Call call) {
  return submit({Operation::ReduceScatter, std::move(buffer), op, 0, std::move(call)});
}

WorkPtr Communicator::all_to_all(Buffer buffer, Call call) {
  return submit({Operation::AllToAll, std::move(buffer), ReduceOp::Sum, 0, std::move(call)});
}

WorkPtr Communicator::barrier(Call call) {
  return submit({Operation::Barrier, {}, ReduceOp::Sum, 0, std::move(call)});
}

Allocation Communicator::allocate(std::size_t bytes, const Call& /*call*/) {
  constexpr std::size_t kAlignment = 64;
  void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  if (data == nullptr) throw std::bad_alloc();
  std::memset(data, 0, bytes);
  return {std::shared_ptr<void>(data, std::free), static_cast<std::byte*>(data), {}};
}

WorkPtr Communicator::submit(Collective collective) {
  members_.check_alarm();
  const auto refuse = [&](const std::string& reason) {
    collective.sequence = sequence_ + 1;
    throw Error(concat("rank ", members_.id(), ": ", collective.describe(), ": ", reason));
  };
  const bool in_parts = collective.operation == Operation::AllGather ||
                        collective.operation == Operation::ReduceScatter ||
                        collective.operation == Operation::AllToAll;
  if (in_parts && collective.buffer.count % size() != 0) {
    refuse(concat("the count must be a multiple of the ", size(), " ranks"));
  }
  if (collective.root < 0 || collective.root >= size()) {
    refuse(concat("the root must be between 0 and ", size() - 1));
  }
  if (collective.buffer.data == nullptr && collective.buffer.count > 0)
    refuse("the buffer is null");
  if (collective.operation == Operation::AllToAll && collective.buffer.own_part == nullptr) {
    refuse("it cannot work in place");
  }
  if ((collective.buffer.averaged || collective.buffer.own_part != nullptr) && !is_on_device()) {
    refuse("only a device's backend averages, or works out of place");
  }
  collective.sequence = ++sequence_;
  stacks::note_progress();
  return start(std::move(collective));
}

}  // namespace allstep::detail
