#pragma once

#include <allstep/call.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>

namespace allstep::detail {

struct Comm;

/// The results of the program's collectives before Checkpoints' run(), in a job with --min-ranks.
///
/// A joiner runs that part of the program in a group of one, whose answers would give it another
/// seed, split or vocabulary than the job has. So the first ranks record theirs, and the joiner
/// gets rank 0's in place of its own. A call is known by its kind, label and line, and not by its
/// turn, since a program may keep a joiner from making some.
class Answers {
 public:
  static Answers& of(Comm& group);
  explicit Answers(Comm& group) : group_(group) {}

  /// Says whose collectives are made while it lives. The library's own are neither recorded nor
  /// replayed: they go by the group's true size, and a joiner gets their outcome with the state.
  class Caller {
   public:
    enum Kind : std::uint8_t { Library, Program };

    Caller(Comm& group, Kind kind);
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller();

   private:
    Answers* answers_ = nullptr;
    Kind outer_ = Program;
  };

  /// One collective, from its start until it has its result. It does nothing once run() has begun.
  class Question {
   public:
    Question(Comm& group, const char* operation, const Call& call);

    bool is_recorded() const { return answers_ != nullptr; }
    /// The root that the collective is to have: a joiner's group has only one.
    int root(int of_job) const;
    /// If is_recorded(). Takes this group's answer, and gives the job's if that is another.
    std::optional<std::string> settle(std::string own) const;
    /// Makes a tensor that holds this group's answer hold the job's.
    void settle_in_place(const at::Tensor& result, bool is_sum = false) const;
    /// The job's answer to an all_gather(), which may be of more ranks.
    at::Tensor settle_stacked(const at::Tensor& result) const;

   private:
    std::optional<at::Tensor> settle_tensor(const at::Tensor& result, bool stacked) const;

    Answers* answers_ = nullptr;
    std::string name_;
    std::optional<Caller> parts_;
  };

  bool is_open() const;
  /// On rank 0, once the program has reached run().
  void publish();
  /// On a joiner. Waits until the job has reached run(), and turns the joiner away if it may have
  /// misread an answer.
  void await_job();
  void close();

  /// Whether the program may have read the group's size, by which it might divide a sum. A binding
  /// that sees each such read starts with false.
  bool size_was_read = true;

 private:
  struct Answer {
    std::string question;
    std::uint32_t checksum = 0;
    std::string bytes;  ///< Empty if they were too many to keep.

    static auto fields(auto& self) { return std::tie(self.question, self.checksum, self.bytes); }
  };

  void record(const std::string& question, std::string bytes);
  std::optional<std::string> replay(const std::string& question, const std::string& own);
  void fetch();

  Comm& group_;
  Caller::Kind caller_ = Caller::Program;
  bool is_closed_ = false;
  std::string recorded_;
  /// On a joiner, the job's answers that are still to be given.
  std::optional<std::map<std::string, std::deque<Answer>>> to_replay_;
  /// The first sum that was another in the job than on the joiner alone.
  std::string other_sum_;
};

}  // namespace allstep::detail
