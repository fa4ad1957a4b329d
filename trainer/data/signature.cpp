#include "trainer/data/signature.h"

#include <algorithm>

#include "trainer/report/files.h"
#include "trainer/report/json.h"

namespace allstep::trainer {

std::string Signature::to_json() const {
  Json json{{"input", input}, {"outputs", outputs}, {"classes", class_names}};
  if (!class_weights.empty()) json["class_weights"] = class_weights;
  if (!mean.empty()) json["mean"] = mean;
  if (!std.empty()) json["std"] = std;
  if (reads_bytes || reads_tokens) json["reads"] = reads_bytes ? "bytes" : "tokens";
  if (tokenizer != 0) json["tokenizer"] = tokenizer;
  if (label_mean != 0 || label_std != 1) {
    json["label_mean"] = label_mean;
    json["label_std"] = label_std;
  }
  if (!table.empty()) json["table"] = Json::parse(table);
  return json_text(json) + "\n";
}

Signature Signature::load(const Path& file) {
  Signature signature;
  try {
    const auto json = Json::parse(read_text(file, 256 << 20));
    signature = {json.at("input"), json.at("outputs"), json.at("classes")};
    signature.class_weights = json.value("class_weights", std::vector<double>());
    signature.mean = json.value("mean", std::vector<double>());
    signature.std = json.value("std", std::vector<double>());
    signature.reads_bytes = json.value("reads", "") == "bytes";
    signature.reads_tokens = json.value("reads", "") == "tokens";
    signature.tokenizer = json.value("tokenizer", std::uint64_t{0});
    signature.label_mean = json.value("label_mean", 0.0);
    signature.label_std = json.value("label_std", 1.0);
    if (json.contains("table")) signature.table = json.at("table").dump();
  } catch (const Json::exception& error) {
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
