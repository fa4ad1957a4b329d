#include <allstep/settings.h>

#include "trainer/report/text.h"

namespace allstep {

bool Settings::has(const std::string& key) {
  const std::string name = detail::canonical_key("task." + key);
  asked_.insert(name);
  return document_.find(name) != nullptr;
}

template <typename T>
T Settings::get(const std::string& key) {
  const std::string name = detail::canonical_key("task." + key);
  if (!has(key)) trainer::refuse(document_.origin(name), ": ", name, " is missing");
  if constexpr (std::is_same_v<T, std::filesystem::path>) paths_.insert(name);
  T result{};
  document_.find(name)->read(result);
  return result;
}

template bool Settings::get(const std::string&);
template std::int64_t Settings::get(const std::string&);
template double Settings::get(const std::string&);
template std::string Settings::get(const std::string&);
template std::filesystem::path Settings::get(const std::string&);
template std::vector<std::int64_t> Settings::get(const std::string&);
template std::vector<double> Settings::get(const std::string&);
template std::vector<std::string> Settings::get(const std::string&);

void Settings::reject_unread() const {
  std::vector<std::string> known(asked_.begin(), asked_.end());
  known.emplace_back("task.program");
  for (const auto& [key, entry] : document_.entries()) {
    if (!key.starts_with("task.") || key == known.back() || asked_.contains(key)) continue;
    trainer::refuse(entry.origin, ": unknown key ", key, "; the nearest is ",
                    trainer::nearest(key, known));
  }
}

}  // namespace allstep
