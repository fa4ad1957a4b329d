#pragma once

#include <allstep/task.h>

#include "trainer/data/dataset.h"

// What the trainer asks of Python, to which it does not link: the package implements this.
namespace allstep::trainer {

struct TrainerJob;

/// The traceback of a fault in the user's code, which a restart would meet again.
class CodeError : public InputError {
 public:
  using InputError::InputError;
};

/// The model of a built-in task.
struct Network {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> forward;
  bool collective = false;
  /// For a Python model that classifies text: also takes a mask with 1 for each real token.
  std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> masked;
};

class ForeignTask : public Task {
 public:
  /// Whether the split can only be read from its start, and so by one thread and in order.
  virtual bool is_stream(Split split) const = 0;
};

class ForeignTokenizer : public Tokenizer {
 public:
  /// Whether a token is a special one, such as the one that ends a text.
  virtual bool is_special(std::int64_t id) const = 0;
};

/// Makes what a config names in Python. All that it makes keeps a reference to the job.
class Interpreter {
 public:
  virtual ~Interpreter() = default;

  virtual Network make_network(const TrainerJob& job, const Signature& signature) const = 0;
  virtual std::unique_ptr<Task> make_task(TrainerJob& job) const = 0;
  virtual std::shared_ptr<const ForeignTokenizer> open_tokenizer(const TrainerJob& job) const = 0;
  /// `tokenizer` is what open_tokenizer() gave, or null.
  virtual ConvertedTable convert_table(const TrainerJob& job, const TableRequest& request,
                                       const ForeignTokenizer* tokenizer) const = 0;
  /// The keys of a job for a table, as TOML. `label` and `decimal` are those keys, if they are set.
  virtual std::string suggest_table_job(const Path& table, const std::string& label,
                                        const std::string& decimal) const = 0;
  /// Throws the traceback of Python code that has failed within backward, if any has.
  virtual void throw_from_backward() const = 0;
};

}  // namespace allstep::trainer
