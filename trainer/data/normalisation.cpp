#include "trainer/data/normalisation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "common/hash.h"
#include "common/wire.h"
#include "trainer/data/formats.h"

namespace allstep::trainer {
namespace {

/// Of more data than this, "auto" looks at evenly spread samples: all would take an epoch.
constexpr std::int64_t kMeasuredValues = std::int64_t{1} << 28;
constexpr std::int64_t kLeastMeasuredSamples = 4096;

/// The channels or features of a sample: `run` values in a row belong to one, in turn.
struct Groups {
  std::int64_t count;
  std::int64_t run;
};

/// The groups that `count` means or spreads stand for. Nothing if that many fit no axis.
std::optional<Groups> groups_for(std::int64_t count, const Shape& shape, const Config& config) {
  const std::int64_t size = count_elements(shape);
  if (count == 1 || (!shape.empty() && count == shape.front())) return Groups{count, size / count};
  const bool as_stored = !config.model.python.empty() && !shape.empty();
  if (as_stored && (count == size || count == shape.back())) return Groups{count, 1};
  return std::nullopt;
}

/// How many values "auto" makes, if the other key does not tell.
std::int64_t automatic_count(const Shape& shape, const Config& config) {
  // Nothing tells [time, features] from [channels, time].
  if (shape.size() < 3) return count_elements(shape);
  const bool channels_last = !config.model.python.empty() && shape.front() > 4;
  return channels_last ? std::min(shape.front(), shape.back()) : shape.front();
}

Groups checked_groups(const Config& config, const Shape& shape, const std::vector<double>& mean,
                      const std::vector<double>& spread) {
  Groups groups{1, count_elements(shape)};
  for (const auto& [key, values] : {std::pair("data.mean", &mean), {"data.std", &spread}}) {
    const std::int64_t count = std::ssize(*values);
    if (count <= 1) continue;
    const std::optional<Groups> fitting = groups_for(count, shape, config);
    if (!fitting || (groups.count > 1 && groups.count != count)) {
      const std::int64_t wanted = groups.count > 1 ? groups.count : automatic_count(shape, config);
      refuse(config.document.origin(key), ": ", key, " has ", count, " values, but the input has ",
             counted(wanted, shape.size() < 3 ? "feature" : "channel"));
    }
    groups = *fitting;
  }
  return groups;
}

struct Moments {
  double count = 0;
  double mean = 0;
  double squares = 0;  ///< Of the distances from the mean.

  /// Chan's rule, which loses nothing to a large offset.
  void add(const Moments& other) {
    if (other.count == 0) return;
    const double share = other.count / (count + other.count);
    const double distance = other.mean - mean;
    squares += other.squares + distance * distance * count * share;
    mean += distance * share;
    count += other.count;
  }

  /// The standard deviation. It is 1 for a constant, which may differ in its last bits after
  /// resizing.
  double spread() const {
    const double deviation = std::sqrt(squares / count);
    return deviation > std::max(1e-12 * std::abs(mean), 1e-30) ? deviation : 1;
  }
};

Moments moments_of(const double* values, std::int64_t count) {
  double offset = 0;
  for (std::int64_t i = 0; i < count; ++i) offset += values[i] - values[0];
  Moments moments{static_cast<double>(count), values[0] + offset / static_cast<double>(count)};
  for (std::int64_t i = 0; i < count; ++i) {
    moments.squares += (values[i] - moments.mean) * (values[i] - moments.mean);
  }
  return moments;
}

/// The moments of the samples `first` to `end - 1` among `measured`.
std::vector<Moments> measure_block(const Dataset& data, const Config& config, Groups groups,
                                   std::int64_t first, std::int64_t end, std::int64_t measured) {
  std::vector<Moments> moments(groups.count);
  std::vector<double> input(count_elements(data.signature.input));
  std::vector<double> values(config.data.target == "value" ? data.signature.outputs : 0);
  std::int64_t label = 0;
  const Slot target = values.empty() ? Slot(&label) : Slot(values.data());
  for (std::int64_t i = first; i < end; ++i) {
    // A random sample of each stretch, since a fixed stride could meet only some classes.
    const std::int64_t start = i * data.train.size() / measured;
    const std::int64_t stretch = (i + 1) * data.train.size() / measured - start;
    const auto index = start + static_cast<std::int64_t>(detail::mix(0, i) % stretch);
    try {
      data.train.source->read(data.train.row(index), std::nullopt, input.data(), target);
    } catch (const BadFile&) {
      if (!config.data.skip_bad_files) throw;
      continue;  // Training will report the bad file.
    }
    for (std::int64_t at = 0, group = 0; at < std::ssize(input); at += groups.run) {
      moments[group].add(moments_of(&input[at], groups.run));
      if (++group == groups.count) group = 0;
    }
  }
  return moments;
}

/// Collective. The blocks and the order of their sum do not depend on the ranks.
std::vector<Moments> measure(const DataContext& context, const Dataset& data, Groups groups) {
  const std::int64_t measured = std::min(
      data.train.size(),
      std::max(kLeastMeasuredSamples, kMeasuredValues / count_elements(data.signature.input)));
  const std::int64_t blocks = std::clamp<std::int64_t>((1 << 18) / groups.count, 1, 64);
  std::vector<std::string> mine;
  for (std::int64_t block = context.rank; block < blocks; block += context.ranks) {
    std::string& packed = mine.emplace_back(detail::wire::pack(block));
    for (const Moments& moments :
         measure_block(data, context.config, groups, block * measured / blocks,
                       (block + 1) * measured / blocks, measured)) {
      packed += detail::wire::pack(moments.count, moments.mean, moments.squares);
    }
  }
  std::vector<std::string> all = context.pool(mine);
  std::ranges::sort(all, {}, [](const std::string& packed) {
    return detail::wire::Reader(packed).number<std::int64_t>();
  });
  std::vector<Moments> total(groups.count);
  for (const std::string& packed : all) {
    detail::wire::Reader in(std::string_view(packed).substr(sizeof(std::int64_t)));
    for (Moments& moments : total) {
      moments.add({in.number<double>(), in.number<double>(), in.number<double>()});
    }
  }
  return total;
}

class Normalised : public Source {
 public:
  Normalised(std::shared_ptr<const Source> source, std::int64_t values, Groups groups,
             std::vector<double> mean, std::vector<double> spread)
      : source_(std::move(source)),
        values_(values),
        groups_(groups),
        mean_(std::move(mean)),
        spread_(std::move(spread)) {
    mean_.resize(groups.count, mean_.empty() ? 0 : double{mean_[0]});
    spread_.resize(groups.count, spread_.empty() ? 1 : double{spread_[0]});
  }

  std::int64_t read(std::int64_t index, Augmentation seed, Slot input, Slot target) const override {
    const std::int64_t count = source_->read(index, seed, input, target);
    with_reals(input, [&]<typename Real>(Real* sample) {
      for (std::int64_t at = 0, group = 0; at < values_; at += groups_.run) {
        normalise(sample + at, groups_.run, static_cast<Real>(mean_[group]),
                  static_cast<Real>(spread_[group]));
        if (++group == groups_.count) group = 0;
      }
    });
    return count;
  }

  std::int64_t size() const override { return source_->size(); }
  std::optional<std::string> name(std::int64_t index) const override {
    return source_->name(index);
  }
  std::int64_t label(std::int64_t index) const override { return source_->label(index); }
  std::uint64_t fingerprint() const override { return source_->fingerprint(); }

 private:
  std::shared_ptr<const Source> source_;
  std::int64_t values_;
  Groups groups_;
  std::vector<double> mean_;
  std::vector<double> spread_;
};

std::vector<double> values_of_key(const Config& config, const std::string& key,
                                  const Numbers& given, const std::vector<double>& stored) {
  if (given.automatic && stored.empty()) {
    refuse(config.document.origin(key), ": ", key,
           R"( is "auto", but the model was trained without that)");
  }
  if (!stored.empty() && !given.values.empty() && given.values != stored) {
    refuse(config.document.origin(key), ": ", key,
           R"( has numbers, but the model was trained with "auto")");
  }
  return stored.empty() ? given.values : stored;
}

}  // namespace

void measure_inputs(const DataContext& context, Dataset& data) {
  const Config& config = context.config;
  const Numbers& mean = config.data.mean;
  const Numbers& spread = config.data.std;
  if (!mean.automatic && !spread.automatic) return;
  const Shape& shape = data.signature.input;
  Groups groups = checked_groups(config, shape, mean.values, spread.values);
  if (groups.count == 1) groups = *groups_for(automatic_count(shape, config), shape, config);
  for (const Moments& moments : measure(context, data, groups)) {
    if (moments.count == 0 || !std::isfinite(moments.squares)) {
      const std::string key = mean.automatic ? "data.mean" : "data.std";
      refuse(config.document.origin(key), ": ", key, R"( is "auto", but the training data )",
             moments.count == 0 ? "has no sample that can be read" : "is too large to square");
    }
    if (mean.automatic) data.signature.mean.push_back(moments.mean);
    if (spread.automatic) data.signature.std.push_back(moments.spread());
  }
}

void normalise_inputs(const Config& config, Dataset& data) {
  const Signature& signature = data.signature;
  const auto& mean = values_of_key(config, "data.mean", config.data.mean, signature.mean);
  const auto& spread = values_of_key(config, "data.std", config.data.std, signature.std);
  if (mean.empty() && spread.empty()) return;
  const Groups groups = checked_groups(config, signature.input, mean, spread);
  // Parts that share a source must go on doing so.
  std::map<const Source*, std::shared_ptr<const Source>> wrapped;
  for (Part* part : {&data.train, &data.validation, &data.test}) {
    if (!part->source) continue;
    std::shared_ptr<const Source>& source = wrapped[part->source.get()];
    if (!source) {
      source = std::make_shared<Normalised>(part->source, count_elements(signature.input), groups,
                                            mean, spread);
    }
    part->source = source;
  }
}

}  // namespace allstep::trainer
