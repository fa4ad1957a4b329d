#pragma once

// What tests can ask of the stand-in device. They do not link it: the runtime loads the library
// that ALLSTEP_DEVICE_PLUGIN names.

#include <c10/core/Device.h>
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>

namespace allstep::standin {

inline bool is_standin(c10::Device device) { return device.is_privateuseone(); }

template <typename Result, typename... Arguments>
Result call(const std::string& name, Arguments... arguments) {
  void* const function = dlsym(RTLD_DEFAULT, ("allstep_standin_" + name).c_str());
  if (function == nullptr) throw std::logic_error("the stand-in device is not loaded");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

/// Counts what all threads do from its construction on.
class Counter {
 public:
  /// Operators and copies. Views, allocations and collectives are none.
  std::int64_t launches() const { return call<std::int64_t>("launches") - launches_; }
  /// The times that a GPU would have blocked the host.
  std::int64_t host_waits() const { return call<std::int64_t>("host_waits") - host_waits_; }

  /// What those operators and copies read and wrote of the device's memory.
  std::int64_t bytes_moved() const { return call<std::int64_t>("bytes_moved") - bytes_moved_; }
  /// The launches by operator, such as "aten::add_".
  std::map<std::string, int> operators() const {
    std::map<std::string, int> counts;
    for (std::int64_t number = launches_, end = number + launches(); number < end; ++number) {
      ++counts[call<const char*>("launch_name", number)];
    }
    return counts;
  }

 private:
  std::int64_t launches_ = call<std::int64_t>("launches");
  std::int64_t host_waits_ = call<std::int64_t>("host_waits");
  std::int64_t bytes_moved_ = call<std::int64_t>("bytes_moved");
};

/// Stands for a captured graph that could still be replayed.
class LiveGraph {
 public:
  LiveGraph() { call<void>("add_graphs", 1); }
  LiveGraph(const LiveGraph&) = delete;
  LiveGraph& operator=(const LiveGraph&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the library is loaded by now.
  ~LiveGraph() { call<void>("add_graphs", -1); }
};

/// A graph capture on the current stream. A host wait or an event query, by any thread, fails and
/// invalidates it.
class GraphCapture {
 public:
  GraphCapture() { call<void>("begin_capture"); }
  GraphCapture(const GraphCapture&) = delete;
  GraphCapture& operator=(const GraphCapture&) = delete;
  ~GraphCapture() { end(); }  // NOLINT(bugprone-exception-escape): the library is loaded by now.

  /// Returns whether the capture is still valid.
  bool end() { return call<bool>("end_capture"); }
};

}  // namespace allstep::standin
