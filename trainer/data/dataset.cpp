#include "trainer/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "common/hash.h"
#include "trainer/data/formats.h"
#include "trainer/data/normalisation.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// Moves a seeded choice of the training samples to the validation part. Both keep their order.
void hold_out(Dataset& data, const Config& config) {
  if (data.validation.source) {
    refuse(config.document.origin("data.validation"),
           ": data.validation is set, but the data has its own validation part");
  }
  const std::vector<bool> chosen = choose_held_out(config, data.train.size());
  data.train.rows.emplace();
  data.validation = data.train;
  for (std::int64_t row = 0; row < std::ssize(chosen); ++row)
    (chosen[row] ? data.validation : data.train).rows->push_back(row);
}

/// "auto" gives each class that occurs the same total, and the samples a mean weight of 1.
std::vector<double> class_weights(const Dataset& data, const Config& config) {
  const Numbers& wanted = config.data.class_weights;
  const std::int64_t classes = data.signature.outputs;
  if (!wanted.automatic && wanted.values.empty()) return {};
  std::vector<double> counts(classes);
  for (std::int64_t i = 0; i < data.train.size(); ++i) {
    ++counts[data.train.source->label(data.train.row(i))];
  }
  if (wanted.automatic) {
    const auto present = static_cast<double>(classes - std::ranges::count(counts, 0.0));
    const double even_share = static_cast<double>(data.train.size()) / present;
    for (double& count : counts) count = count > 0 ? even_share / count : 1;
    return counts;
  }
  const std::string origin = config.document.origin("data.class_weights");
  if (std::ssize(wanted.values) != classes) {
    refuse(origin, ": data.class_weights has ", counted(std::ssize(wanted.values), "value"),
           ", but the data has ", counted(classes, "class"));
  }
  if (std::inner_product(counts.begin(), counts.end(), wanted.values.begin(), 0.0) == 0)
    refuse(origin, ": data.class_weights gives every training sample the weight 0");
  return wanted.values;
}

void require_present(const Path& path, const std::string& subject) {
  std::error_code error;
  if (!std::filesystem::exists(path, error)) {
    refuse(subject, " ", short_path(path), error ? ": " + error.message() : " does not exist");
  }
}

}  // namespace

std::string Dataset::fingerprint() const {
  std::uint64_t hash = 0;
  for (const Part* part : {&train, &validation, &test}) {
    const bool own = part->source && (part == &train || part->source != train.source);
    hash = detail::mix(hash, own ? part->source->fingerprint() : 0);
  }
  const std::int64_t samples = train.size() + validation.size() + test.size();
  return concat(counted(samples, "sample"), " (checksum ", std::hex, hash, ")");
}

std::vector<bool> choose_held_out(const Config& config, std::int64_t size) {
  std::int64_t wanted = std::llround(config.data.validation * static_cast<double>(size));
  if (wanted == 0 || wanted == size) {
    refuse(config.document.origin("data.validation"),
           ": data.validation = ", exact_number(config.data.validation), " of ",
           counted(size, "sample"), " leaves none for ", wanted == 0 ? "validation" : "training");
  }
  std::vector<bool> chosen(size);
  const std::uint64_t seed = detail::mix(detail::stable_hash("validation"), config.train.seed);
  for (std::int64_t row = 0; row < size; ++row) {
    chosen[row] = std::cmp_less(detail::mix(seed, row) % (size - row), wanted);
    wanted -= chosen[row] ? 1 : 0;
  }
  return chosen;
}

void require_trained_tokenizer(const DataContext& context, const Signature& trained) {
  if (trained.tokenizer == 0 || trained.tokenizer == context.tokenizer->fingerprint()) return;
  refuse(context.config.document.origin("data.tokenizer"),
         ": data.tokenizer is not the tokenizer that the model was trained with");
}

std::int64_t check_ids(const Array& ids, std::int64_t end, std::string_view noun,
                       std::string_view advice) {
  const std::int64_t rows_at_once =
      std::max<std::int64_t>(4096 / std::max<std::int64_t>(ids.row_size(), 1), 1);
  std::vector<double> values;
  double largest = 0;
  for (std::int64_t first = 0; first < ids.rows(); first += rows_at_once) {
    const std::int64_t rows = std::min(rows_at_once, ids.rows() - first);
    values.resize(rows * ids.row_size());
    ids.read(first, rows, values.data());
    for (const double& id : values) {
      largest = std::max(largest, id);
      const bool in_range = id >= 0 && id < static_cast<double>(end);
      if (in_range && id == static_cast<double>(static_cast<std::int64_t>(id))) continue;
      const bool whole = id == std::floor(id) && std::abs(id) < 1e18;
      refuse(ids.name(), ": sample ", first + (&id - values.data()) / ids.row_size(), " has the ",
             noun, " ", whole ? std::to_string(std::llround(id)) : exact_number(id), ", but ", noun,
             "s ",
             !whole   ? "are whole numbers"
             : id < 0 ? "start at 0"
                      : concat("go from 0 to ", end - 1, advice));
    }
  }
  return static_cast<std::int64_t>(largest);
}

std::string some_of(const std::vector<std::string>& items) {
  constexpr std::int64_t kShown = 12;
  if (std::ssize(items) <= kShown) return join(items);
  return concat(join(std::span(items).first(kShown)), " and ",
                grouped_number(std::ssize(items) - kShown), " more");
}

Dataset open_dataset(const DataContext& context) {
  const DataConfig& config = context.config.data;
  // A table's path may be a pattern, and its rows are held out before anything is learnt from it.
  if (!config.is_table())
    require_present(config.path, context.config.document.origin("data.path") + ": data.path");
  Dataset data = config.is_table()           ? open_table(context)
                 : config.format == "images" ? open_images(context)
                 : config.format == "text"   ? open_text(context)
                                             : open_arrays(context);
  if (config.validation > 0 && !config.is_table()) hold_out(data, context.config);
  data.signature.class_weights = class_weights(data, context.config);
  if (!context.trained) measure_inputs(context, data);
  normalise_inputs(context.config, data);
  return data;
}

Dataset open_input(const DataContext& context, const Signature& signature, const Path& path,
                   bool labelled) {
  const std::string& format = context.config.data.format;
  if (format != "table") require_present(path, "--input");
  Dataset data = format == "table"    ? open_table(context, signature, path, labelled)
                 : format == "images" ? open_images(context, signature, path, labelled)
                 : format == "text"   ? open_text(context, signature, path, labelled)
                                      : open_arrays(context, signature, path, labelled);
  if (format == "text") return data;
  data.signature = signature;
  normalise_inputs(context.config, data);
  return data;
}

}  // namespace allstep::trainer
