#pragma once

#include <memory>
#include <mutex>
#include <typeindex>
#include <vector>

namespace allstep::detail {

/// What the layers above keep for each group, one object of each type. A group does not know them.
class Attachments {
 public:
  Attachments() = default;
  Attachments(const Attachments&) = delete;
  Attachments& operator=(const Attachments&) = delete;
  ~Attachments() {
    while (!objects_.empty()) objects_.pop_back();  // A later one may use an earlier one.
  }

  /// Makes the object from the arguments if there is none yet.
  template <typename T, typename... Arguments>
  T& get(Arguments&&... arguments) {
    const std::lock_guard lock(mutex_);
    for (const auto& [type, object] : objects_) {
      if (type == typeid(T)) return *static_cast<T*>(object.get());
    }
    const auto made = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    objects_.emplace_back(typeid(T), made);
    return *made;
  }

 private:
  std::recursive_mutex mutex_;
  std::vector<std::pair<std::type_index, std::shared_ptr<void>>> objects_;
};

}  // namespace allstep::detail
