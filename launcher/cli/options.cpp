#include "launcher/cli/options.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <csignal>

#include "common/address.h"
#include "common/cpus.h"
#include "common/gpus.h"
#include "common/host.h"
#include "common/text.h"
#include "common/worker_variables.h"
#include "launcher/process/numa.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// The longest duration whose milliseconds fit into a message's 32 bits.
constexpr int kLongestSeconds = 2'000'000;

/// Hosts that are named are meant to be up, unlike nodes that a scheduler starts.
constexpr Duration kHostsTimeout = 120s;

void warn(const std::string& message) { say("warning: " + message); }

std::string parse_name(const std::string& text, std::string_view flag) {
  if (text.size() > 255) throw UsageError(concat(flag, " is longer than 255 bytes"));
  return text;
}

int count_workers(const Flags& flags, DefaultWorkers fallback) {
  const std::string asked = flags.text("nproc-per-node");
  if (asked.empty() && !fallback.one_per_gpu) return fallback.otherwise;
  if (asked == "cpu") return usable_cpus();
  if (asked == "xpu") throw UsageError("--nproc-per-node cannot count XPUs; give their number");
  if (asked.empty() || asked == "gpu" || asked == "auto") {
    const GpuProbe probe = probe_gpus_in_child();
    if (!probe.gpus.empty()) return static_cast<int>(probe.gpus.size());
    // Without -n, the workers report a broken driver, since only they know whether they need it.
    if (!asked.empty() && probe.outcome == GpuProbe::Outcome::DriverFails) {
      throw UsageError(concat("--nproc-per-node ", asked, ": the CUDA driver fails: ",
                              probe.problem, "; try allstep doctor, or give a number"));
    }
    if (asked == "gpu") throw UsageError("--nproc-per-node gpu: no GPU found; try allstep doctor");
    return asked.empty() ? fallback.otherwise : usable_cpus();
  }
  return parse_integer(asked, "--nproc-per-node, unless gpu, cpu or auto,", 1, kMostWorkersPerNode);
}

void parse_node_range(const std::string& text, Rendezvous& rendezvous) {
  const auto colon = text.find(':');
  const auto what = concat("--nnodes ", text, ": each number");
  rendezvous.min_nodes = parse_integer(text.substr(0, colon), what, 1, kMostNodes);
  rendezvous.max_nodes = parse_integer(text.substr(colon + 1), what, 1, kMostNodes);
  if (rendezvous.min_nodes > rendezvous.max_nodes) {
    throw UsageError(concat("--nnodes ", text, ": MIN is more than MAX"));
  }
}

bool parse_truth(std::string text, std::string_view what) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter));
  if (contains(" 1 true t yes y ", concat(' ', text, ' '))) return true;
  if (contains(" 0 false f no n ", concat(' ', text, ' '))) return false;
  throw UsageError(concat(what, " must be true or false, not '", text, "'"));
}

void parse_rendezvous_settings(const std::string& list, Rendezvous& rendezvous) {
  int attempts = 3;
  for (const auto& setting : split(list, ",")) {
    const auto equals = setting.find('=');
    if (equals == std::string::npos) {
      throw UsageError(concat("--rdzv-conf: '", setting, "' is not KEY=VALUE"));
    }
    const std::string key(trim(std::string_view(setting).substr(0, equals)));
    const std::string value(trim(std::string_view(setting).substr(equals + 1)));
    const std::string what = "--rdzv-conf " + key;
    if (key == "join_timeout" || key == "timeout") {
      rendezvous.join_timeout = parse_seconds(value, what);
    } else if (key == "last_call_timeout") {
      rendezvous.last_call = parse_seconds(value, what);
    } else if (key == "keep_alive_interval") {
      rendezvous.heartbeat = std::max<Duration>(parse_seconds(value, what), 10ms);
    } else if (key == "keep_alive_max_attempt") {
      attempts = parse_integer(value, what, 1, 1000);
    } else if (key == "is_host") {
      rendezvous.is_host = parse_truth(value, what);
    } else if (key == "read_timeout" || key == "close_timeout" || key == "heartbeat_timeout") {
      warn(what + " has no effect: it is about torchrun's store, and the launchers use none");
    } else if (key == "store_type") {
      if (value != "tcp")
        throw UsageError(concat(what, '=', value, " cannot apply; only tcp does"));
    } else {
      const Words known{"join_timeout", "last_call_timeout", "keep_alive_interval",
                        "keep_alive_max_attempt", "is_host"};
      warn(concat(what, " is ignored: the keys are ", join(known), suggest(key, known)));
    }
  }
  rendezvous.silence =
      std::min<Duration>(rendezvous.heartbeat * attempts, std::chrono::seconds(kLongestSeconds));
  // If the limit of silence were one interval, even a punctual heartbeat would come too late.
  rendezvous.heartbeat = std::min(rendezvous.heartbeat, rendezvous.silence / 2);
}

bool is_static(const Flags& flags, const Rendezvous& rendezvous) {
  const bool range = rendezvous.min_nodes < rendezvous.max_nodes;
  const std::string backend = flags.text("rdzv-backend");
  if (backend.empty()) return !range && (flags.given("node-rank") || !flags.given("rdzv-endpoint"));
  if (backend != "static" && backend != "c10d") {
    throw UsageError(concat("--rdzv-backend ", backend, " cannot apply; use c10d, which needs no ",
                            "server of its own, or static"));
  }
  if (backend == "static" && range) {
    throw UsageError("a range of nodes needs --rdzv-backend c10d and --rdzv-endpoint");
  }
  return backend == "static";
}

void locate_coordinator(const Flags& flags, bool fixed_ranks, Rendezvous& rendezvous) {
  const bool alone = rendezvous.max_nodes == 1;
  const bool by_endpoint = flags.given("rdzv-endpoint").has_value();
  if (!fixed_ranks && !by_endpoint && !alone) {
    throw UsageError("nodes without fixed ranks need --rdzv-endpoint HOST[:PORT] to meet at");
  }
  const char* flag = by_endpoint ? "rdzv-endpoint" : "master-addr";
  auto [host, port] = parse_endpoint(parse_name(flags.text(flag), flag), concat("--", flag));
  if (const auto named = flags.given("master-port"); named && !by_endpoint) {
    const int number = parse_integer(*named, "--master-port", 0, 65535);
    if (port && *port != number) throw UsageError("--master-addr and --master-port differ in port");
    port = number;
  }
  if (by_endpoint && (flags.given("master-addr") || flags.given("master-port"))) {
    warn("--master-addr and --master-port have no effect beside --rdzv-endpoint");
  }
  if (host != "localhost" && (!alone || !by_endpoint || net::is_local(host)))
    rendezvous.host = host;
  rendezvous.port = port.value_or(alone ? 0 : fixed_ranks ? 29500 : 29400);
  if (!alone && rendezvous.port == 0) {
    throw UsageError("several nodes cannot meet at port 0; name a port");
  }
}

std::string new_run_id() {
  std::string id = to_hex(random_bytes(16));
  for (const int at : {8, 13, 18, 23}) id.insert(at, "-");
  return id;
}

Rendezvous parse_rendezvous(const Flags& flags) {
  Rendezvous rendezvous{.secret = environment_variable("ALLSTEP_SECRET").value_or("")};
  parse_node_range(flags.text("nnodes"), rendezvous);
  if (flags.on("standalone")) {
    if (rendezvous.min_nodes > 1) throw UsageError("--standalone is for one node; drop --nnodes");
    const Words unused = flags.spelled_out(
        {"rdzv-backend", "rdzv-endpoint", "rdzv-id", "master-addr", "master-port"});
    if (!unused.empty()) warn("--standalone overrides " + join(unused));
    rendezvous.max_nodes = 1;
    rendezvous.run_id = new_run_id();
  } else {
    const bool fixed_ranks = is_static(flags, rendezvous);
    if (fixed_ranks) {
      const auto what = concat("--node-rank, with --nnodes ", rendezvous.max_nodes, ',');
      rendezvous.node_rank =
          parse_integer(flags.text("node-rank"), what, 0, rendezvous.max_nodes - 1);
      rendezvous.join_timeout = 900s;
    } else if (flags.text("node-rank") != "0") {
      warn("--node-rank has no effect: with c10d, ranks are dealt out as nodes arrive");
    }
    // To torchrun, these flags mean node 0 of a static job.
    rendezvous.may_be_static = !fixed_ranks && !flags.given("rdzv-backend") &&
                               rendezvous.min_nodes == rendezvous.max_nodes;
    locate_coordinator(flags, fixed_ranks, rendezvous);
    const std::string unnamed = rendezvous.port == 0 ? new_run_id() : kUnnamedJob;
    rendezvous.run_id = parse_name(flags.given("rdzv-id").value_or(unnamed), "--rdzv-id");
  }
  if (const auto address = flags.given("local-addr")) {
    rendezvous.local_addr =
        parse_endpoint(parse_name(*address, "--local-addr"), "--local-addr").host;
  }
  if (flags.given("hosts") || flags.given("hostfile")) rendezvous.join_timeout = kHostsTimeout;
  parse_rendezvous_settings(flags.text("rdzv-conf"), rendezvous);
  return rendezvous;
}

StreamChoice parse_streams(const std::string& text, const std::string& flag) {
  const std::string what = flag + ": a choice of streams";
  if (!contains(text, ":")) return {.everyone = parse_integer(text, what, 0, 3)};
  StreamChoice choice;
  for (const auto& item : split(text, ",")) {
    const auto colon = item.find(':');
    if (colon == std::string::npos) {
      throw UsageError(concat(flag, ": '", item, "' is not LOCAL_RANK:STREAMS"));
    }
    const int rank =
        parse_integer(item.substr(0, colon), flag + ": a local rank", 0, kMostWorkersPerNode - 1);
    choice.by_local_rank[rank] = parse_integer(item.substr(colon + 1), what, 0, 3);
  }
  return choice;
}

/// Splits a list at its commas. A doubled comma stands for a comma within an item.
Words parse_filters(std::string_view list) {
  Words filters(1);
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (list[i] == ',' && list.substr(i, 2) != ",,") {
      filters.emplace_back();
      continue;
    }
    filters.back() += list[i];
    if (list[i] == ',') ++i;
  }
  std::erase(filters, "");
  return filters;
}

LogOptions parse_logs(const Flags& flags) {
  LogOptions logs{.folder = flags.text("log-dir"),
                  .redirects = parse_streams(flags.text("redirects"), "--redirects"),
                  .tee = parse_streams(flags.text("tee"), "--tee"),
                  .prefix = flags.given("log-line-prefix-template"),
                  .duplicate_filters = {parse_filters(flags.text("duplicate-stdout-filters")),
                                        parse_filters(flags.text("duplicate-stderr-filters"))}};
  if (!logs.prefix) logs.prefix = environment_variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  for (const auto& rank : split(flags.text("local-ranks-filter"), ",")) {
    logs.shown_ranks.insert(
        parse_integer(rank, "--local-ranks-filter: a local rank", 0, kMostWorkersPerNode - 1));
  }
  return logs;
}

std::vector<int> parse_signals(const std::string& list) {
  std::vector<int> signals{SIGUSR1};
  for (const auto& name : split(list, ",")) {
    const auto signal = signal_number(name);
    const Words known{"SIGTERM", "SIGINT",  "SIGHUP", "SIGQUIT", "SIGUSR1",
                      "SIGUSR2", "SIGALRM", "SIGURG", "SIGXCPU", "SIGPWR"};
    if (!signal || std::ranges::count(known, name) == 0) {
      throw UsageError(concat("--signals-to-handle: '", name, "' is none of ", join(known)));
    }
    signals.push_back(*signal);
  }
  return signals;
}

void refuse_what_cannot_apply(const Flags& flags) {
  // As under torchrun, which also starts a script or program anew whatever the method.
  const std::string method = flags.text("start-method");
  if (method != "spawn" && method != "fork" && method != "forkserver") {
    throw UsageError(
        concat("--start-method must be spawn, fork or forkserver, not '", method, "'"));
  }
  for (const auto& [flag, only] :
       {std::pair("event-log-handler", "null"), {"logs-specs", "default"}}) {
    if (flags.text(flag) == only) continue;
    throw UsageError(concat("--", flag, ' ', flags.text(flag), " cannot apply: it names a Python ",
                            "plug-in of torchrun; --log-dir, --redirects and --tee work"));
  }
  if (const auto text = flags.given("monitor-interval")) parse_seconds(*text, "--monitor-interval");
}

}  // namespace

Duration parse_seconds(std::string_view text, std::string_view what) {
  const auto seconds = to_number<double>(trim(text));
  if (!seconds || !(*seconds >= 0)) {
    throw UsageError(concat(what, " must be a number of seconds, not '", text, "'"));
  }
  return Duration(std::llround(std::min<double>(*seconds, kLongestSeconds) * 1000));
}

int parse_integer(std::string_view text, std::string_view what, int least, int most) {
  const auto number = to_number<int>(trim(text));
  if (!number || *number < least || *number > most) {
    throw UsageError(
        concat(what, " must be a whole number from ", least, " to ", most, ", not '", text, "'"));
  }
  return *number;
}

net::Endpoint parse_endpoint(std::string_view text, std::string_view flag) {
  if (trim(text).starts_with('@')) throw UsageError(concat(flag, ": '", text, "' names no host"));
  try {
    return net::parse_endpoint(text);
  } catch (const Error& error) {
    throw UsageError(concat(flag, ": ", error.what()));
  }
}

JobSpec job_from_flags(const Flags& flags, DefaultWorkers default_workers) {
  refuse_what_cannot_apply(flags);
  JobSpec job{
      .environment = current_environment(),
      .role = parse_name(flags.text("role"), "--role"),
      .rendezvous = parse_rendezvous(flags),
      .max_restarts = parse_integer(flags.text("max-restarts"), "--max-restarts", 0, 999'999'999),
      .forwarded_signals = parse_signals(flags.text("signals-to-handle")),
      .virtual_local_rank = flags.on("virtual-local-rank"),
      .logs = parse_logs(flags)};
  job.workers = count_workers(flags, default_workers);
  if (const auto least = flags.given("min-ranks")) {
    job.min_ranks = parse_integer(*least, "--min-ranks", 1, kMostMembers);
  }
  if (const auto grace = flags.given("shutdown-timeout")) {
    job.grace = parse_seconds(*grace, "--shutdown-timeout");
  } else if (const auto inherited = environment_variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")) {
    job.grace = parse_seconds(*inherited, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
  }
  if (const auto timeout = environment_variable("ALLSTEP_TIMEOUT")) {
    job.worker_timeout = parse_seconds(*timeout, "ALLSTEP_TIMEOUT");
  }
  // The last four variables are set only if this launcher is the worker of another.
  for (const char* name :
       {"ALLSTEP_SECRET", kStoreVariable, kStatusVariable, kStampVariable, kMemberVariable}) {
    job.environment.erase(name);
  }
  job.environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = flags.text("signals-to-handle");
  return job;
}

void share_machine(const Flags& flags, JobSpec& job) {
  if (job.workers > 1 && !job.environment.contains("OMP_NUM_THREADS")) {
    job.environment["OMP_NUM_THREADS"] = concat(std::max(1, usable_cores() / job.workers));
  }
  if (const auto visible = job.environment.find("CUDA_VISIBLE_DEVICES");
      job.virtual_local_rank && visible != job.environment.end()) {
    const auto gpus = std::ssize(split(visible->second, ","));
    if (gpus < job.workers) {
      throw UsageError(concat("--virtual-local-rank: CUDA_VISIBLE_DEVICES=", visible->second,
                              " has no GPU for local rank ", gpus));
    }
  }
  if (const auto mode = flags.given("numa-binding")) {
    const auto binding = parse_numa_binding(*mode);
    job.cpus =
        bind_near_gpus(binding, job.workers, probe_gpus_in_child().gpus, allowed_cpus(), "/sys");
  }
}

}  // namespace allstep::launcher
