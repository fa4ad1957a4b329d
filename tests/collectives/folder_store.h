#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "collectives/store.h"
#include "common/deadline.h"

namespace allstep::test {

/// A store for threads or processes, with a file for each key.
class FolderStore final : public detail::Store {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::filesystem::create_directories(folder_);
  }

  void set(const std::string& key, const std::string& value) override {
    const auto draft = path_of(key + ".draft");
    std::ofstream(draft, std::ios::binary) << value;
    std::filesystem::rename(draft, path_of(key));
  }

  std::string get(const std::string& key, int writer) override {
    for (const detail::Stopwatch stopwatch; !exists(path_of(key));
         stopwatch.pause(detail::Seconds(0.01))) {
      if (stopwatch.waited().count() > 60)
        throw PeerError(writer, "the key " + key + " was never set");
    }
    std::ostringstream value;
    value << std::ifstream(path_of(key), std::ios::binary).rdbuf();
    return value.str();
  }

 private:
  std::filesystem::path path_of(std::string key) const {
    std::ranges::replace(key, '/', '-');
    return folder_ / key;
  }

  std::filesystem::path folder_;
};

}  // namespace allstep::test
