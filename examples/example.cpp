#include "example.h"

#include <ATen/Context.h>
#include <ATen/ops/tensor.h>
#include <c10/core/DefaultDtype.h>

#include <charconv>
#include <cstdio>
#include <string_view>

namespace example {
namespace {

bool read_steps(int argc, char** argv, std::int64_t& steps) {
  std::string_view text;
  if (argc == 1) return true;
  if (argc == 3 && std::string_view(argv[1]) == "--steps") text = argv[2];
  if (argc == 2 && std::string_view(argv[1]).starts_with("--steps=")) text = argv[1] + 8;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), steps);
  return error == std::errc() && end == text.data() + text.size() && steps >= 0;
}

}  // namespace

int run(int argc, char** argv, std::int64_t default_steps,
        const std::function<double(const allstep::Group&, std::int64_t steps)>& train) {
  std::int64_t steps = default_steps;
  if (!read_steps(argc, argv, steps)) {
    const bool asked = std::string_view(argv[1]) == "--help";
    std::fprintf(asked ? stdout : stderr,
                 "usage: allstep run -n RANKS %s [--steps N]\nN is a whole number from 0, by "
                 "default %lld.\n",
                 argv[0], static_cast<long long>(default_steps));
    return asked ? 0 : 2;
  }
  try {
    const auto group = allstep::Group::from_environment();
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
    at::manual_seed(0);
    const double loss = train(group, steps);
    if (group.rank() == 0) std::printf("loss %.12g\n", loss);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

std::vector<Indices> shares(const allstep::DistributedSampler& sampler, std::int64_t steps) {
  std::vector<Indices> all;
  for (std::int64_t epoch = 0; std::ssize(all) < steps; ++epoch) {
    for (Indices& share : sampler.epoch(epoch)) all.push_back(std::move(share));
  }
  all.resize(steps);
  return all;
}

Indices held_out(const allstep::Group& group, std::int64_t training, std::int64_t count) {
  Indices share = allstep::DistributedSampler(group, count, {count, /*shuffle=*/false}).epoch(0)[0];
  for (std::int64_t& index : share) index += training;
  return share;
}

at::Tensor rows(const allstep::Group& group, const at::Tensor& data, const Indices& indices) {
  return data.index_select(0, at::tensor(indices, at::kLong)).to(group.device());
}

}  // namespace example
