#include <array>
#include <map>

#include "collectives/diagnosis.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/plugin.h"
#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/timeout_report.h"
#include "common/wire.h"

namespace allstep::detail::mpi {
namespace {

constexpr int kStoreTag = 0;
constexpr const char* kActivity = "the rendezvous over MPI";

class MpiCommunicator final : public messages::MessageCommunicator {
 public:
  MpiCommunicator(Library& library, std::unique_ptr<Monitor> monitor,
                  std::unique_ptr<Channel> channel, const messages::Options& options)
      : MessageCommunicator("mpi", std::move(monitor), std::move(channel), options),
        library_(library),
        closer_(library_.add([this] { close(); })) {}

  ~MpiCommunicator() override {
    library_.remove(closer_);
    close();
  }

 private:
  void note_lost_peer() override { library_.never_finalize(); }

  Library& library_;
  Library::Closers::iterator closer_;
};

/// A store without a server: a writer sends each value to those who may read it.
class World final : public MpiWorld {
 public:
  World(Library& library, Seconds timeout)
      : library_(library), timeout_(timeout), channel_(library, timeout) {}
  World(const World& parent, const std::vector<int>& ranks)
      : library_(parent.library_),
        timeout_(parent.timeout_),
        channel_(parent.channel_, ranks, timeout_) {}

  ~World() override {
    if (std::uncaught_exceptions() > 0) channel_.abandon(messages_);
  }

  int rank() const override { return channel_.rank(); }
  int size() const override { return channel_.size(); }
  int id_of(int rank) const override { return channel_.members().id_of(rank); }

  void set(const std::string& key, const std::string& value) override {
    values_[key] = value;
    const std::string& bytes = messages_->emplace_back(wire::pack(key, value));
    for (int peer = 0; peer < (key.starts_with(kForRankZero) ? 1 : size()); ++peer) {
      if (peer != rank()) channel_.send(peer, kStoreTag, std::as_bytes(std::span(bytes)));
    }
    finish_messages();
  }

  std::string get(const std::string& key, int writer) override {
    while (!values_.contains(key)) {
      int length = -1;
      await([&] { return (length = channel_.probe(writer, kStoreTag)) < 0 ? writer : -1; });
      std::string& bytes = messages_->emplace_back(length, '\0');
      channel_.receive(writer, kStoreTag, std::as_writable_bytes(std::span(bytes)), nullptr);
      finish_messages();
      wire::Reader in(bytes);
      const std::string name = in.text();
      values_[name] = in.text();
    }
    return values_.at(key);
  }

  std::unique_ptr<MpiWorld> subset(const std::vector<int>& ranks) override {
    return std::make_unique<World>(*this, ranks);
  }

  std::unique_ptr<Communicator> connect(const messages::Options& options) override {
    auto channel = std::make_unique<Channel>(channel_, timeout_);
    auto monitor = std::make_unique<Monitor>(channel->members(), *this, "mpi/monitor");
    return std::make_unique<MpiCommunicator>(library_, std::move(monitor), std::move(channel),
                                             options);
  }

 private:
  void finish_messages() {
    await([&] { return channel_.pending_peer(); });
  }

  /// Polls until `late_peer` names nobody.
  void await(const std::function<int()>& late_peer) {
    int peer = 0;
    Deadline(timeout_).await(
        [&] { return (peer = late_peer()) < 0; },
        [&](Seconds waited) { warn_late(id_of(rank()), {id_of(peer)}, waited, kActivity); },
        [&](Seconds waited) {
          library_.never_finalize();
          throw timeout_error(id_of(rank()), {id_of(peer)}, waited, kActivity);
        });
  }

  Library& library_;
  Seconds timeout_;
  Channel channel_;
  std::shared_ptr<std::list<std::string>> messages_ = std::make_shared<std::list<std::string>>();
  std::map<std::string, std::string> values_;
};

class Plugin final : public MpiPlugin {
 public:
  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    const std::string_view all = text.data();
    return std::string(all.substr(0, all.find_first_of(",\n")));
  }

  std::unique_ptr<MpiWorld> join(Seconds timeout) override {
    report_timeout(timeout);
    library_.start(timeout);
    return std::make_unique<World>(library_, timeout);
  }

 private:
  Library library_;
};

}  // namespace
}  // namespace allstep::detail::mpi

allstep::detail::MpiPlugin* allstep_mpi_plugin() {
  // One per process, as MPI is. It is never destroyed, because static groups may outlive it.
  static auto* const plugin = new allstep::detail::mpi::Plugin;
  return plugin;
}
