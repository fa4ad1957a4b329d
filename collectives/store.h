#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "collectives/members.h"

namespace allstep::detail {

/// The key-value store through which the ranks of one group find each other.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Waits for a key that rank `writer` sets. Throws a PeerError naming it at the store's deadline.
  virtual std::string get(const std::string& key, int writer) = 0;

  /// The job-wide id of one of the ranks that meet here.
  virtual int id_of(int rank) const { return rank; }

  /// What all ranks of the job know, and a stranger who can read the store does not. May be empty.
  virtual std::string secret() const { return {}; }

  /// That of the groups which meet here now, if they have one. Waiting for a key heeds it.
  virtual std::shared_ptr<const AbortSignal> abort_signal() const { return {}; }

  Members members(int rank, int size) const {
    std::vector<int> ids = Members(rank, size).ids();
    for (int& id : ids) id = id_of(id);
    return {rank, std::move(ids), abort_signal()};
  }
};

/// The part of a job's store in which the processes with `ids` meet, as ranks 0, 1, ...
class PrefixStore final : public Store {
 public:
  PrefixStore(std::shared_ptr<Store> whole, std::string prefix, std::vector<int> ids)
      : whole_(std::move(whole)), prefix_(std::move(prefix)), ids_(std::move(ids)) {}

  void set(const std::string& key, const std::string& value) override {
    whole_->set(prefix_ + key, value);
  }
  std::string get(const std::string& key, int writer) override {
    return whole_->get(prefix_ + key, id_of(writer));
  }
  int id_of(int rank) const override { return ids_.at(rank); }
  std::string secret() const override { return whole_->secret(); }
  std::shared_ptr<const AbortSignal> abort_signal() const override {
    return whole_->abort_signal();
  }

 private:
  std::shared_ptr<Store> whole_;
  std::string prefix_;
  std::vector<int> ids_;
};

}  // namespace allstep::detail
