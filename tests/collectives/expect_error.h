#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

namespace allstep::test {

inline void expect_mentions(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    EXPECT_NE(text.find(part), std::string::npos) << "\"" << part << "\" is not in:\n" << text;
  }
}

/// Expects `action` to throw a `Kind` whose text has all the `parts`.
template <typename Kind>
void expect_error(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
    ADD_FAILURE() << "no error, though one was due that says: " << parts.at(0);
  } catch (const Kind& error) {
    expect_mentions(error.what(), parts);
  }
}

}  // namespace allstep::test
