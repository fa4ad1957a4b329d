#include "collectives/nccl/communicator.h"
#include "tests/collectives/rig.h"

#ifdef ALLSTEP_TEST_EMULATOR
#include "tests/collectives/emulator/emulator.h"
#endif

namespace allstep::test {
namespace {

using detail::nccl::Gpu;

#ifdef ALLSTEP_TEST_EMULATOR
std::shared_ptr<detail::nccl::Api> make_api() {
  return std::shared_ptr<Emulator>(new Emulator, [](Emulator* emulator) {
    const Emulator::Record record = emulator->record();
    EXPECT_EQ(record.violations, std::vector<std::string>());
    EXPECT_EQ(record.live_events, 0);
    EXPECT_EQ(record.live_bytes, 0);
    delete emulator;
  });
}
#else
std::shared_ptr<detail::nccl::Api> make_api() { return detail::nccl::vendor_api(); }
#endif

class NcclRig final : public Rig {
 public:
  NcclRig(detail::Store& store, Seconds timeout)
      : gpu_(Gpu::for_local_rank(make_api(), rank())),
        scope_(gpu_),
        stream_(gpu_.make_stream()),
        device_(detail::nccl::connect(gpu_, store, rank(), size(), timeout)) {}

  Communicator& communicator() override { return *device_; }

  Buffer upload(const Bytes& bytes, DataType type) override {
    if (bytes.empty()) return Rig::upload(bytes, type);
    const auto memory = gpu_.allocate(bytes.size(), stream_);
    copy(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
    return {memory.get(), bytes.size() / size_of(type), type, memory, {stream_.get()}};
  }

  Bytes download(const Buffer& buffer) override {
    if (buffer.count == 0) return Rig::download(buffer);
    Bytes bytes(buffer.bytes(), '\0');
    copy(bytes.data(), buffer.data, bytes.size(), cudaMemcpyDeviceToHost);
    gpu_.check(gpu_.api().stream_synchronize(stream_.get()), "copy");
    return bytes;
  }

 private:
  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) const {
    gpu_.check(gpu_.api().memcpy_async(target, source, bytes, kind, stream_.get()), "copy");
  }

  Gpu gpu_;
  Gpu::Scope scope_;
  detail::nccl::OwnedStream stream_;
  std::shared_ptr<detail::nccl::DeviceCommunicator> device_;
};

}  // namespace

std::vector<Variant> nccl_variants() {
  return {{"nccl", [](detail::Store& store, Seconds timeout) {
             return std::make_unique<NcclRig>(store, timeout);
           }}};
}

}  // namespace allstep::test
