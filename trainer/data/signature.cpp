#include "trainer/data/signature.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "trainer/report/files.h"

namespace allstep::trainer {

std::string Signature::to_json() const {
  std::vector<std::string> names(class_names.size());
  std::ranges::transform(class_names, names.begin(), in_quotes);
  std::string json = concat(R"({"input": )", shape_text(input), R"(, "outputs": )", outputs,
                            R"(, "classes": [)", join(names), "]");
  for (const auto& [key, values] :
       {std::pair("class_weights", &class_weights), {"mean", &mean}, {"std", &std}}) {
    std::vector<std::string> numbers(values->size());
    std::ranges::transform(*values, numbers.begin(), exact_number);
    if (!numbers.empty()) json += concat(", ", in_quotes(key), ": [", join(numbers), "]");
  }
  if (reads_bytes || reads_tokens)
    json += concat(R"(, "reads": )", in_quotes(reads_bytes ? "bytes" : "tokens"));
  if (tokenizer != 0) json += concat(R"(, "tokenizer": )", tokenizer);
  return json + "}\n";
}

Signature Signature::load(const Path& file) {
  Signature signature;
  try {
    const auto json = nlohmann::json::parse(read_file(file, 256 << 20));
    signature = {json.at("input"), json.at("outputs"), json.at("classes")};
    signature.class_weights = json.value("class_weights", std::vector<double>());
    signature.mean = json.value("mean", std::vector<double>());
    signature.std = json.value("std", std::vector<double>());
    signature.reads_bytes = json.value("reads", "") == "bytes";
    signature.reads_tokens = json.value("reads", "") == "tokens";
    signature.tokenizer = json.value("tokenizer", std::uint64_t{0});
  } catch (const nlohmann::json::exception& error) {
    refuse(short_path(file), " is damaged: ", error.what());
  }
  const auto one_a_class = [&](const auto& items) {
    return items.empty() || std::ssize(items) == signature.outputs;
  };
  if (count_elements(signature.input) <= 0 || signature.outputs < 1 ||
      signature.outputs > kMaxOutputs || !one_a_class(signature.class_names) ||
      !one_a_class(signature.class_weights) ||
      std::ranges::any_of(signature.std, [](double spread) { return spread <= 0; })) {
    refuse(short_path(file), " is damaged: its sizes fit no model");
  }
  return signature;
}

}  // namespace allstep::trainer
