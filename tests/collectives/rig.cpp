#include "tests/collectives/rig.h"

#include <cstdlib>

#include "collectives/messages/tcp.h"
#include "collectives/shm/communicator.h"
#include "collectives/store_gather.h"
#include "common/text.h"
#include "tests/collectives/folder_store.h"

namespace allstep::test {
namespace {

std::string variable(const std::string& name, const std::string& otherwise) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : otherwise;
}

class HostRig final : public Rig {
 public:
  HostRig(std::shared_ptr<Communicator> communicator, bool allocates)
      : communicator_(std::move(communicator)), allocates_(allocates) {}

  Communicator& communicator() override { return *communicator_; }

  Buffer upload(const Bytes& bytes, DataType type) override {
    if (!allocates_) return Rig::upload(bytes, type);
    const detail::Allocation memory = communicator_->allocate(bytes.size(), {});
    bytes.copy(reinterpret_cast<char*>(memory.data), bytes.size());
    return {memory.data, bytes.size() / size_of(type), type, memory.owner};
  }

 private:
  std::shared_ptr<Communicator> communicator_;
  bool allocates_;
};

Variant shm_variant(const std::string& name, detail::ShmOptions options, bool allocates) {
  return {name, [=](detail::Store& store, Seconds timeout) mutable {
            options.timeout = timeout;
            return host_rig(connect_shm(store, rank(), size(), options), allocates);
          }};
}

Variant tcp_variant(const std::string& name, detail::messages::Options options) {
  return {name, [=](detail::Store& store, Seconds timeout) mutable {
            options.timeout = timeout;
            return host_rig(detail::messages::connect_tcp(store, rank(), size(), options));
          }};
}

}  // namespace

int rank() { return std::stoi(variable("OMPI_COMM_WORLD_RANK", variable("RANK", "0"))); }
int size() { return std::stoi(variable("OMPI_COMM_WORLD_SIZE", variable("WORLD_SIZE", "1"))); }

Buffer Rig::upload(const Bytes& bytes, DataType type) {
  const auto memory = std::make_shared<std::vector<char>>(bytes.begin(), bytes.end());
  return {memory->data(), bytes.size() / size_of(type), type, memory};
}

Bytes Rig::download(const Buffer& buffer) {
  return buffer.count == 0 ? Bytes() : Bytes(static_cast<const char*>(buffer.data), buffer.bytes());
}

std::unique_ptr<Rig> host_rig(std::shared_ptr<Communicator> communicator, bool allocates) {
  return std::make_unique<HostRig>(std::move(communicator), allocates);
}

std::vector<Variant> variants() {
  const std::string backend = variable("ALLSTEP_TEST_BACKEND", "shm");
#ifdef ALLSTEP_TEST_MPI
  if (backend == "mpi") return mpi_variants();
#endif
#ifdef ALLSTEP_TEST_NCCL
  if (backend == "nccl") return nccl_variants();
#endif
  if (backend == "tcp") {
    return {tcp_variant("tcp", {}), tcp_variant("tcp_two_levels", {.hosts = kUnevenHosts})};
  }
  if (backend != "shm") throw Error("this program lacks the backend " + backend);
  return {shm_variant("shm", {}, false), shm_variant("shm_buckets", {}, true),
          shm_variant("shm_small_staging", {.staging_bytes = 20'000, .spare_core = true}, false)};
}

std::unique_ptr<detail::Store> RankTest::open_store(const std::string& name) const {
  const std::string folder = variable("ALLSTEP_TEST_FOLDER", "");
  if (folder.empty()) throw Error("ALLSTEP_TEST_FOLDER must name an empty folder");
  const auto& test = *testing::UnitTest::GetInstance()->current_test_info();
  return std::make_unique<FolderStore>(std::filesystem::path(folder) / test.name() / name);
}

std::vector<std::string> RankTest::meet(const std::string& value) {
  return exchange_values(*open_store("meetings"), rank(), size(), std::to_string(++meetings_),
                         value);
}

std::unique_ptr<Rig> RankTest::connect(Seconds timeout) {
  meet();
  auto rig = GetParam().connect(*open_store(std::to_string(++connections_)), timeout);
  meet();
  return rig;
}

}  // namespace allstep::test
