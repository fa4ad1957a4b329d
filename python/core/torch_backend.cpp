// The torch.distributed backend "allstep".

#include <ATen/Parallel.h>
#include <allstep/group.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <malloc.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "common/cpus.h"
#include "common/text.h"
#include "common/timeout_report.h"
#include "python/core/convert.h"
#include "python/core/torch_transfers.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using c10d::OpType;
using transfers::Tensors;
using Started = c10::intrusive_ptr<c10d::Work>;

/// Whether the ranks share memory, and their tensor operations leave no core idle.
bool fills_the_cores(const Group& group) {
  return group.state().host().backend() == "shm" &&
         detail::usable_cpus() / group.local_size() <= at::get_num_threads();
}

/// Runs on a group's own communicators, so that its calls and the group's are checked against each
/// other. The base class refuses by name what is not here.
class TorchBackend final : public c10d::Backend {
 public:
  explicit TorchBackend(const Group& group)
      : c10d::Backend(group.rank(), group.size()),
        group_(group),
        fills_the_cores_(fills_the_cores(group)) {
    if (const at::Device device = group.device(); !device.is_cpu()) {
      side_stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
    }
    // Once the interpreter is finalizing, no thread may ask for its lock.
    py::module_::import("atexit").attr("register")(
        py::cpp_function([weak = std::weak_ptr(completer_)] {
          if (const auto completer = weak.lock()) completer->stop();
        }));
  }

  Group group() const {
    const std::lock_guard lock(group_mutex_);
    if (!group_) throw Error("this process group has been destroyed");
    return *group_;
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "allstep"; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    const detail::Seconds timeout = group().state().host().timeout();
    return c10::make_intrusive<Options>(getBackendName(),
                                        std::chrono::round<std::chrono::milliseconds>(timeout));
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    const Group members = group();
    members.state().host().set_timeout(timeout);
    members.state().tensors().set_timeout(timeout);
    detail::report_timeout(timeout);
  }

  void shutdown() override {
    try {
      // Peers may still need this rank for a call that nobody has waited for.
      for (const TorchWorkPtr& work : completer_->pending()) work->synchronize();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): their futures have it.
    }
    abort();
  }

  void abort() override {
    completer_->stop();
    std::optional<Group> last;
    const std::lock_guard lock(group_mutex_);  // Released before the group is.
    last.swap(group_);
  }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(OpType::BROADCAST, "broadcast", tensors, tensors, options, [&](Transfer& it) {
      transfers::broadcast(it, only(it, tensors), static_cast<int>(options.rootRank));
    });
  }

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(OpType::ALLREDUCE, "all_reduce", tensors, tensors, options, [&](Transfer& it) {
      transfers::all_reduce(it, only(it, tensors), options.reduceOp);
    });
  }

  Started allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Started allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return start(OpType::COALESCED, "all_reduce", tensors, tensors, options, [&](Transfer& it) {
      for (const at::Tensor& tensor : tensors) transfers::all_reduce(it, tensor, options.reduceOp);
    });
  }

  Started reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const std::string name = detail::concat("reduce to ", options.rootRank);
    return start(OpType::REDUCE, name, tensors, tensors, options, [&](Transfer& it) {
      if (only(it, tensors).is_sparse()) transfers::refuse(it, "takes no sparse tensor");
      transfers::all_reduce(it, tensors[0], options.reduceOp, is_root(it, options.rootRank));
    });
  }

  Started allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return start(OpType::ALLGATHER, "all_gather", inputs, outputs.at(0), options,
                 [&](Transfer& it) { transfers::all_gather(it, outputs[0], only(it, inputs)); });
  }

  /// `outputs` has a list for each rank.
  Started allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Tensors results;
    for (const Tensors& list : outputs) results.insert(results.end(), list.begin(), list.end());
    return start(
        OpType::ALLGATHER_COALESCED, "all_gather", inputs, results, options, [&](Transfer& it) {
          if (std::ssize(outputs) != size_ ||
              std::ranges::any_of(
                  outputs, [&](const Tensors& list) { return list.size() != inputs.size(); })) {
            transfers::refuse(
                it, detail::concat("needs ", size_, " lists of ", inputs.size(), " outputs"));
          }
          for (std::size_t index = 0; index < inputs.size(); ++index) {
            Tensors column;
            for (const Tensors& list : outputs) column.push_back(list[index]);
            transfers::all_gather(it, column, inputs[index]);
          }
        });
  }

  Started _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  Started allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return start(OpType::_ALLGATHER_BASE, "all_gather", inputs, outputs, options,
                 [&](Transfer& it) {
                   for (std::size_t index = 0; index < inputs.size(); ++index) {
                     transfers::all_gather_into(it, outputs.at(index), inputs[index]);
                   }
                 });
  }

  Started gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const Tensors wanted = options.rootRank == rank_ ? outputs.at(0) : Tensors();
    const std::string name = detail::concat("gather to ", options.rootRank);
    return start(OpType::GATHER, name, inputs, wanted, options, [&](Transfer& it) {
      is_root(it, options.rootRank);
      transfers::all_gather(it, wanted, only(it, inputs));
    });
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Started gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    const Tensors wanted = options.rootRank == rank_ ? Tensors{output} : Tensors();
    const std::string name = detail::concat("gather to ", options.rootRank);
    return start(OpType::GATHER, name, {input}, wanted, options, [&](Transfer& it) {
      is_root(it, options.rootRank) ? transfers::all_gather_into(it, output, input)
                                    : transfers::all_gather(it, {}, input);
    });
  }
#endif

  Started alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return start(OpType::ALLTOALL, "all_to_all", inputs, outputs, options,
                 [&](Transfer& it) { transfers::all_to_all(it, outputs, inputs); });
  }

  Started alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return start(OpType::ALLTOALL_BASE, "all_to_all", {input}, {output}, options,
                 [&](Transfer& it) {
                   transfers::all_to_all(it, transfers::split_rows(it, output, output_sizes),
                                         transfers::split_rows(it, input, input_sizes));
                 });
  }

  Started scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return start(OpType::SCATTER, "scatter", outputs, outputs, options, [&](Transfer& it) {
      transfers::scatter(it, only(it, outputs),
                         is_root(it, options.rootRank) ? inputs.at(0) : Tensors(),
                         static_cast<int>(options.rootRank));
    });
  }

  Started reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return start(OpType::REDUCE_SCATTER, "reduce_scatter", outputs, outputs, options,
                 [&](Transfer& it) {
                   transfers::reduce_scatter(it, only(it, outputs), inputs.at(0), options.reduceOp);
                 });
  }

  Started _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  Started reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return start(OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", inputs, outputs, options,
                 [&](Transfer& it) {
                   for (std::size_t index = 0; index < inputs.size(); ++index) {
                     transfers::reduce_scatter_from(it, outputs.at(index), inputs[index],
                                                    options.reduceOp);
                   }
                 });
  }

  /// As on Gloo and NCCL, the results of earlier calls are there afterwards.
  Started barrier(const c10d::BarrierOptions& options) override {
    return start(OpType::BARRIER, "barrier", {}, {}, options, [&](Transfer& it) {
      if (side_stream_) {
        const c10::impl::VirtualGuardImpl device(side_stream_->device_type());
        device.synchronizeStream(*side_stream_);
        device.synchronizeStream(device.getStream(side_stream_->device()));
        it.group.state().throw_if_failed();
      }
      it.parts.push_back(it.communicator->barrier(it.call));
      it.epilogue.emplace_back([earlier = completer_->pending()] {
        for (const TorchWorkPtr& work : earlier) work->synchronize();
      });
    });
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

 private:
  static const at::Tensor& only(const Transfer& transfer, const Tensors& tensors) {
    if (tensors.size() != 1) transfers::refuse(transfer, "takes one tensor for each rank");
    return tensors[0];
  }

  bool is_root(const Transfer& transfer, std::int64_t root) const {
    if (root < 0 || root >= size_) transfers::refuse(transfer, "names no rank of its group");
    return root == rank_;
  }

  Transfer open(const std::string& name, const Tensors& given, const Tensors& results) const {
    const Call call = [&] {
      const py::gil_scoped_acquire held;
      return caller("dist." + name);
    }();
    const Group members = group();
    const detail::Connection& connection = members.state().connection;
    const at::Device device = given.empty() ? at::Device(at::kCPU) : given[0].device();
    Transfer transfer{members, device.is_cpu() ? connection.host : connection.tensors, device, call,
                      results};
    if (!device.is_cpu() && device != members.device()) {
      transfers::refuse(transfer, detail::concat("has a tensor on ", device,
                                                 ", but this rank uses ", members.device()));
    }
    if (members.rank() != rank_ || members.size() != size_) {
      transfers::refuse(transfer,
                        "cannot follow a change of the job's ranks: call destroy_process_group(), "
                        "and initialise torch.distributed again");
    }
    members.state().refuse_capture(call);
    return transfer;
  }

  template <typename CallOptions, typename Fill>
  Started start(OpType type, const std::string& name, const Tensors& given, const Tensors& results,
                const CallOptions& options, const Fill& fill) {
    const ReleasedGil released;
    Transfer transfer = open(name, given, results);
    const at::Device device = transfer.device;
    std::unique_lock lock(starting_);
    fill(transfer);
    if (transfer.parts.empty()) transfers::refuse(transfer, "has no tensor");
    ++calls_;
    const auto work = c10::make_intrusive<TorchWork>(type, std::move(transfer), options.timeout);
    if (!device.is_cpu()) {
      const c10::impl::VirtualGuardImpl streams(device.type());
      work->complete_on(options.asyncOp ? side_stream_.value() : streams.getStream(device));
    } else if (options.asyncOp && fills_the_cores_ &&
               torch::autograd::get_current_graph_task_id() != -1) {
      // Another thread could only take its time from backward, and lose some at each turn.
      lock.unlock();
      work->complete();
    } else if (options.asyncOp && completer_->can_serve_caller()) {
      completer_->add(work);
    } else {
      lock.unlock();
      work->synchronize();
    }
    return work;
  }

  mutable std::mutex group_mutex_;
  std::optional<Group> group_;
  bool fills_the_cores_;
  std::optional<c10::Stream> side_stream_;  ///< For what follows a device's asynchronous calls.
  std::mutex starting_;                     ///< Callbacks make calls too.
  std::atomic<std::uint64_t> calls_ = 0;
  std::shared_ptr<Completer> completer_ = std::make_shared<Completer>();
};

void keep_freed_memory() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The most that glibc would choose by itself.
  ::mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}

}  // namespace

void bind_torch_backend(py::module_& module) {
  module.def("keep_freed_memory", keep_freed_memory);
  py::module_::import("torch.distributed");
  py::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "TorchBackend")
      .def(py::init([](const Group& group) { return c10::make_intrusive<TorchBackend>(group); }))
      .def_property_readonly("group", &TorchBackend::group);
  bind_torch_store(module);
}

}  // namespace allstep::python
