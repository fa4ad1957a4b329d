#pragma once

#include <limits>
#include <string_view>
#include <variant>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// The numbers that a key, or each item of a list, may be.
struct Range {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  bool open_low = false;
  bool open_high = false;

  bool contains(double value) const;
  /// "from 1 to 64", "above 0", or nothing if there are no bounds.
  std::string describe() const;
};

/// The jobs that a key has an effect on.
struct Scope {
  std::string_view description;
  bool (*includes)(const Config&) = [](const Config&) { return true; };
};

enum class OnResume {
  /// Another value would make it another job, and is refused.
  Fixed,
  /// May change, and the trainer says that it did.
  Noted,
  /// May change. For a path, what is compared is the content.
  Free,
};

struct Key {
  using Field =
      std::variant<bool*, std::int64_t*, double*, std::string*, Path*, std::optional<bool>*,
                   std::optional<std::int64_t>*, std::optional<double>*, std::vector<std::int64_t>*,
                   std::vector<double>*, std::vector<std::string>*, Numbers*, Literal::Table*,
                   CountOrAuto*>;

  std::string name;
  Field field;
  std::string_view help;
  OnResume on_resume = OnResume::Free;
  Scope scope;
  Range range;
  std::vector<std::string> choices;
  /// A value to show in a new config, for a key that is unset by default.
  std::string_view example;

  /// Checks the entry's type and range, and stores it in the field.
  void assign(const Entry& entry) const;
  /// The key's value, or nothing if it is unset.
  std::optional<Literal> value() const;
  /// "whole number, at least 1".
  std::string describe_type() const;

  std::string section() const { return name.substr(0, name.find('.')); }
  std::string leaf() const { return name.substr(name.find('.') + 1); }
};

/// Every key, in the order of the reference, pointing at its field in `config`. Parsing,
/// suggestions, `allstep init`, `allstep check`, the resume rules and the docs all come from here.
std::vector<Key> keys_of(Config& config);

}  // namespace allstep::trainer
