#include "trainer/commands/worker.h"

#include <allstep/allocator.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "common/host.h"
#include "common/user_file.h"
#include "runtime/api/internal.h"
#include "trainer/commands/commands.h"
#include "trainer/commands/provenance.h"
#include "trainer/commands/python_worker.h"
#include "trainer/config/render.h"
#include "trainer/loop/agreement.h"
#include "trainer/loop/memory.h"
#include "trainer/loop/numerics.h"
#include "trainer/tasks/foreign.h"

namespace allstep {
namespace trainer {
namespace {

/// Whether this is rank 0, as far as the environment tells before the ranks have met.
bool started_as_first_rank() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"}) {
    if (const auto rank = detail::environment_variable(name)) return *rank == "0";
  }
  return true;
}

void print_error(const std::string& message) {
  std::fputs(concat("allstep: ", printable(message), "\n").c_str(), stderr);
}

/// The keys that suit the table that init was given, as TOML.
std::string keys_for_table(const Arguments& arguments, const Interpreter& python) {
  Document given;
  for (const std::string& assignment : arguments.assignments) given.set(assignment);
  const auto text_of = [&](const std::string& key) {
    std::string text;
    if (const Entry* entry = given.find(key)) entry->read(text);
    return text;
  };
  const Path table = std::filesystem::absolute(arguments.table);
  return concat("data.path = ", in_quotes(table.native()), "\n",
                python.suggest_table_job(table, text_of("data.label"), text_of("data.decimal")));
}

/// A table needs `python`.
void write_new_config(const Arguments& arguments, const Interpreter* python) {
  const std::string name = short_path(arguments.config);
  if (is_present(arguments.config)) refuse(name, " exists already; name another file");
  const bool of_table = !arguments.table.empty();
  const std::string text = render_template(arguments.kind, arguments.config, arguments.assignments,
                                           of_table ? keys_for_table(arguments, *python) : "");
  if (arguments.config.has_parent_path()) make_folder(arguments.config.parent_path());
  write_file(arguments.config, text);
  Console(true).say(concat("wrote ", name,
                           of_table ? "; look over its [data] keys" : "; set data.path in it",
                           ", then try allstep check and allstep train"));
}

/// A config file as this host's first ranks have read it, which a joiner takes in place of what the
/// file holds by then. Hosts may have different files under one name.
class ConfigFile {
 public:
  explicit ConfigFile(const Path& path)
      : name_(concat("config/", detail::host_identity(), '/', path.string())) {
    if (const std::optional<std::string> jobs = detail::published_for_joiner(name_)) {
      document_ = Document::parse(*jobs, path);
      return;
    }
    document_ = Document::load(path);
    text_ = detail::read_text(path, std::numeric_limits<std::int64_t>::max());
  }

  const Document& document() const { return document_; }

  void publish(const Group& group) const {
    if (group.state().is_elastic() && !group.joining())
      group.state().membership().publish(name_, text_);
  }

 private:
  std::string name_;
  Document document_;
  std::string text_;
};

Config read_config(Document document, const Arguments& arguments, bool custom_task) {
  for (const std::string& assignment : arguments.assignments) document.set(assignment);
  custom_task = custom_task || names_python_task(document);
  const bool uses_trained_model =
      arguments.command == Command::Eval || arguments.command == Command::Predict;
  if (uses_trained_model && !arguments.as_configured) {
    const Path weights = arguments.weights.empty() ? output_folder_of(document) : arguments.weights;
    if (const std::optional<TrainedJob> trained = find_trained_job(weights))
      return resolve_as_trained(std::move(document), *trained, custom_task);
  }
  Config config = resolve(std::move(document), custom_task);
  if (!uses_trained_model && !arguments.restart) adopt_from_saved_job(config);
  return config;
}

GroupOptions group_options(const Config& config, Command command) {
  // A job for a cluster can be checked on a laptop.
  if (command == Command::Check) return {.device = "cpu"};
  GroupOptions options{config.distributed.backend, config.train.device, {}, config.distributed.pin};
  if (config.distributed.timeout)
    options.timeout = std::chrono::duration<double>(*config.distributed.timeout);
  return options;
}

/// Throws `error`. If the ranks can meet, they first agree on it, so that it is printed once.
[[noreturn]] void refuse_together(const InputError& error, std::optional<Group>& group) {
  try {
    group = Group::from_environment({.device = "cpu", .timeout = std::chrono::seconds(20)});
    run_on_all(*group, [&] { throw error; });
  } catch (const SharedError&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): each rank then speaks for itself.
  }
  throw error;
}

Group connect(const GroupOptions& options) {
  try {
    return Group::from_environment(options);
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    throw InputError(error.what());  // Such as a GPU that is not there: a restart will not help.
  }
}

int run_job(const Arguments& arguments, const Config& config, const Group& group,
            const TaskFactory& make_task, const Interpreter* python) {
  // Other people's code may map far more than it touches.
  std::optional<MemoryCap> cap;
  if (!make_task && !python && group.device().is_cpu()) cap.emplace(group.local_size());
  TrainerJob job(arguments, config, group, make_task, python);
  cap.reset();
  if (arguments.command == Command::Train) return train(job);
  (arguments.command == Command::Check  ? check
   : arguments.command == Command::Eval ? eval
                                        : predict)(job);
  return EXIT_SUCCESS;
}

int run_command(int argc, const char* const* argv, const TaskFactory& make_task,
                const Interpreter* python, std::optional<Group>& group) {
  Arguments arguments;
  std::optional<ConfigFile> file;
  Config config;
  try {
    arguments = parse_arguments(argc, argv);
    if (!arguments.help.empty() || arguments.command == Command::Init) {
      if (!started_as_first_rank()) return EXIT_SUCCESS;
      if (!arguments.table.empty() && !python) become_python_worker("--kind table", argc, argv);
      arguments.help.empty() ? write_new_config(arguments, python)
                             : Console(true).say(arguments.help);
      return EXIT_SUCCESS;
    }
    config = read_config(file.emplace(arguments.config).document(), arguments,
                         /*custom_task=*/make_task != nullptr);
    if (const auto key = key_for_python(config); key && !make_task && !python)
      become_python_worker(concat(config.document.origin(*key), ": ", *key), argc, argv);
  } catch (const InputError& error) {
    refuse_together(error, group);
  }
  tune_allocator();
  set_numerics(config);
  std::signal(SIGXFSZ, SIG_IGN);  // Past a limit on file size, a write should fail like any other.
  group = connect(group_options(config, arguments.command));
  file.value().publish(*group);
  const detail::Answers::Caller caller(group->state(), detail::Answers::Caller::Library);
  try {
    return run_job(arguments, config, *group, make_task, python);
  } catch (const SharedError& error) {
    if (const auto text = explain_out_of_memory(error.what(), config)) throw SharedError(*text);
    throw;
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    if (const auto text = explain_out_of_memory(message_of(error), config)) refuse(*text);
    throw;
  }
}

/// Prints the error on rank 0. The other ranks wait for that, since the launcher stops rank 0 as
/// soon as one of them exits.
int report(const SharedError& error, const Group& group) {
  if (group.rank() == 0) print_error(error.what());
  try {
    group.barrier();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has failed, and said why.
  }
  return error.exit_code();
}

int run_worker(int argc, const char* const* argv, const TaskFactory& make_task,
               const Interpreter* python) {
  std::optional<Group> group;
  try {
    return run_command(argc, argv, make_task, python, group);
  } catch (const SharedError& error) {
    return report(error, *group);
  } catch (const std::exception& error) {
    print_error(message_of(error));
    return dynamic_cast<const InputError*>(&error) ? detail::kUsageCode : detail::kFailedCode;
  }
}

}  // namespace

int run_built_in(int argc, const char* const* argv, const Interpreter* python) {
  return run_worker(argc, argv, nullptr, python);
}

}  // namespace trainer

int run_task(int argc, const char* const* argv, const TaskFactory& make_task) {
  return trainer::run_worker(argc, argv, make_task, nullptr);
}

}  // namespace allstep
