#include <allstep/gather.h>
#include <allstep/trace.h>

#include <nlohmann/json.hpp>
#include <set>

#include "common/checksum.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep {
namespace {

using nlohmann::json;

constexpr int kFirstBucketTrack = 1000;

/// This rank's events, as items of a JSON array.
std::string render(int rank, const std::vector<detail::Timeline::Event>& events) {
  const auto naming = [&](const char* kind, int track, const std::string& name) {
    return json{
        {"name", kind}, {"ph", "M"}, {"pid", rank}, {"tid", track}, {"args", {{"name", name}}}}
        .dump();
  };
  std::string text = naming("process_name", 0, detail::concat("rank ", rank));
  std::set<int> tracks;
  for (const auto& event : events) {
    const bool is_bucket = event.bucket >= 0;
    const int track = is_bucket ? kFirstBucketTrack + event.bucket : event.thread;
    const std::string name = is_bucket ? "bucket " + std::to_string(event.bucket) : event.name;
    if (tracks.insert(track).second) {
      text +=
          ",\n" + naming("thread_name", track, is_bucket ? name : detail::concat("thread ", track));
    }
    const json span{{"name", name}, {"ph", "X"},         {"pid", rank},
                    {"tid", track}, {"ts", event.begin}, {"dur", event.end - event.begin}};
    text += ",\n" + span.dump(-1, ' ', false, json::error_handler_t::replace);
  }
  return text;
}

}  // namespace

void start_trace(const Group& group, const Call& call) {
  group.barrier(call.as("start a trace"));  // Ranks count time from here, on any host's clock.
  group.state().profiler.timeline.start();
}

void write_trace(const Group& group, const std::filesystem::path& file, const Call& call) {
  const std::string mine = render(group.rank(), group.state().profiler.timeline.stop());
  const std::vector<Value> all = gather_each(group, mine, call.as("write a trace"));
  if (group.rank() != 0) return;
  detail::replace_file(file, [&](detail::OutputFile& output) {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      output.write(rank == 0 ? "{\"traceEvents\":[\n" : ",\n");
      output.write(all[rank].as<std::string>());
    }
    output.write("\n]}\n");
  });
}

}  // namespace allstep
