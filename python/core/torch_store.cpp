// The store that Group.init_process_group() gives torch.distributed. torch's own TCPStore would
// admit anybody who can reach its port.

#include <c10/util/Exception.h>

#include <algorithm>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "common/deadline.h"
#include "common/host.h"
#include "common/store_client.h"
#include "common/store_server.h"
#include "common/text.h"
#include "python/core/convert.h"

namespace allstep::python {
namespace {

using Bytes = std::vector<std::uint8_t>;

std::string as_text(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }
Bytes as_bytes(const std::string& text) { return {text.begin(), text.end()}; }

/// Rank 0's side. After stop_listening() it serves in the background, as long as any rank needs it.
class TorchStoreServer {
 public:
  TorchStoreServer(const std::string& host, int ranks)
      : server_(std::make_unique<detail::StoreServer>(secret_, ranks, detail::Seconds(0))),
        port_(server_->listen(detail::net::listening_host(host))) {}

  const std::string& secret() const { return secret_; }
  int port() const { return port_; }

  void stop_listening() {
    if (!server_) return;
    server_->stop_listening();
    detail::StoreServer::serve_until_unused(std::move(server_));
  }

 private:
  std::string secret_ = detail::random_token();
  std::unique_ptr<detail::StoreServer> server_;
  int port_;
};

class TorchStore final : public c10d::Store {
 public:
  TorchStore(const std::string& host, int port, const std::string& secret) {
    constexpr detail::Seconds kLongestDial{20};
    const std::string name = "rank 0's store at " + detail::net::name_endpoint(host, port);
    detail::net::Socket socket = detail::net::Socket::connect(host, port, kLongestDial);
    if (!socket.open()) {
      throw Error(detail::concat("no answer from ", name, " (the hosts must know each other's ",
                                 "names, and accept each other's connections)"));
    }
    client_ = std::make_shared<detail::StoreClient>(
        std::move(socket), kDefaultTimeout, [name](bool silent) {
          C10_THROW_ERROR(DistNetworkError, name + (silent ? " does not answer" : " hung up"));
        });
    if (!client_->unlock(secret)) throw Error(name + " belongs to another job");
  }

  c10::intrusive_ptr<Store> clone() override { return c10::make_intrusive<TorchStore>(*this); }

  void set(const std::string& key, const Bytes& value) override {
    client_->set(key, as_text(value));
  }

  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& value) override {
    return as_bytes(client_->compare_set(key, as_text(expected), as_text(value)));
  }

  Bytes get(const std::string& key) override {
    std::optional<std::string> value;
    await({key}, timeout_, [&] { return (value = client_->find(key)).has_value(); });
    return as_bytes(value.value());
  }

  std::int64_t add(const std::string& key, std::int64_t addend) override {
    return client_->add(key, addend);
  }

  bool deleteKey(const std::string& key) override { return client_->erase(key); }
  std::int64_t getNumKeys() override { return client_->size(); }

  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(keys, [&](const std::string& key) { return client_->has(key); });
  }

  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    await(keys, timeout, [&] { return check(keys); });
  }

 private:
  static void await(const std::vector<std::string>& keys, std::chrono::milliseconds timeout,
                    const std::function<bool()>& have_come) {
    constexpr detail::Seconds kLongestPause{0.02};
    for (detail::Deadline deadline(timeout); !have_come(); deadline.pause(kLongestPause)) {
      if (timeout == kNoTimeout || !deadline.has_passed()) continue;
      C10_THROW_ERROR(DistStoreError,
                      detail::concat("timeout: no rank has set ", detail::join(keys), " in ",
                                     detail::Seconds(timeout).count(), " s"));
    }
  }

  std::shared_ptr<detail::StoreClient> client_;
};

}  // namespace

void bind_torch_store(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<TorchStoreServer>(module, "TorchStoreServer")
      .def(py::init<const std::string&, int>())
      .def_property_readonly("secret", &TorchStoreServer::secret)
      .def_property_readonly("port", &TorchStoreServer::port)
      .def("stop_listening", &TorchStoreServer::stop_listening, Unlocked());
  py::class_<TorchStore, c10d::Store, c10::intrusive_ptr<TorchStore>>(module, "TorchStore")
      .def(py::init([](const std::string& host, int port, const std::string& secret) {
        const py::gil_scoped_release released;
        return c10::make_intrusive<TorchStore>(host, port, secret);
      }));
}

}  // namespace allstep::python
