#include "trainer/report/record.h"

#include <algorithm>

#include "trainer/report/json.h"
#include "trainer/report/text.h"

namespace allstep::trainer {

std::string Record::to_json() const {
  Json line{{"event", event}};
  if (step > 0) line.update({{"epoch", epoch}, {"step", step}});
  line["samples"] = samples;
  for (const auto& [name, value] : figures) line[name] = value;
  return json_text(line);
}

std::string Record::figures_text() const {
  std::vector<std::string> parts;
  parts.reserve(figures.size());
  for (const auto& [name, value] : figures)
    parts.push_back(concat(name, " ", rounded_number(value)));
  return join(parts);
}

const double* Record::find(const std::string& name) const {
  const auto found = std::ranges::find(figures, name, &Figures::value_type::first);
  return found == figures.end() ? nullptr : &found->second;
}

void Record::set(const std::string& name, double value) {
  const auto found = std::ranges::find(figures, name, &Figures::value_type::first);
  (found == figures.end() ? figures.emplace_back(name, 0) : *found).second = value;
}

}  // namespace allstep::trainer
