#include "runtime/bootstrap/request.h"

#include <allstep/error.h>

#include <algorithm>
#include <vector>

#include "common/text.h"

namespace allstep::detail {
namespace {

std::string choice(const std::string& what, const std::string& given, const std::string& variable,
                   const VariableLookup& variables, const std::vector<std::string>& valid) {
  const std::string value = given == "auto" ? variables(variable).value_or(given) : given;
  if (std::ranges::find(valid, value) != valid.end()) return value;
  throw Error(concat("unknown ", what, " \"", value, '"', given == "auto" ? " in " + variable : "",
                     "; choose from ", join(valid)));
}

Seconds read_timeout(const GroupOptions& options, const VariableLookup& variables) {
  const std::string text = variables("ALLSTEP_TIMEOUT").value_or("600");
  const double seconds =
      options.timeout ? options.timeout->count() : to_number<double>(text).value_or(0);
  if (!(seconds > 0)) {
    throw Error(
        concat(options.timeout ? concat("the timeout ", seconds) : "ALLSTEP_TIMEOUT=" + text,
               " is not a positive number of seconds"));
  }
  return Seconds(std::min(seconds, 1e9));  // Keeps "inf" within what clocks can count.
}

}  // namespace

Request read_request(const GroupOptions& options, const VariableLookup& variables) {
  Request request{
      choice("backend", options.backend, "ALLSTEP_BACKEND", variables,
             {"auto", "shm", "nccl", "mpi"}),
      choice("device", options.device, "ALLSTEP_DEVICE", variables, {"auto", "cpu", "cuda"}),
      read_timeout(options, variables),
      choice("setting", "auto", "ALLSTEP_COMPRESSION", variables, {"auto", "on", "off"})};
  if (request.backend == "auto") return request;
  const std::string device = request.backend == "nccl" ? "cuda" : "cpu";
  if (request.device != "auto" && request.device != device) {
    throw Error(concat("the backend ", request.backend, " works on the device ", device, ", not ",
                       request.device, "; leave one of the two at \"auto\""));
  }
  request.device = device;
  return request;
}

}  // namespace allstep::detail
