#pragma once

// Every rank of a real job runs these tests. Each also computes, alone and with plain LibTorch,
// what one process gets on the whole batch. The environment chooses the device.

#include <allstep/allstep.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <array>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace testing_allstep {

using at::Tensor;

inline constexpr double kExact = 1e-9;
inline constexpr double kTinyBuckets = 1e-4;

/// The ways in which the runtime can be connected.
enum class Path : std::uint8_t {
  Shared,   ///< Peers address each other's buckets.
  Private,  ///< They do not, as with MPI.
  Queued,   ///< Only ATen may touch tensors either, as on a GPU.
};

const allstep::Group& world();
inline c10::Device device() { return world().device(); }
inline at::TensorOptions on_device(at::ScalarType type = at::kDouble) {
  return at::device(device()).dtype(type);
}

/// The paths that differ on the world's device: all on CPUs, else the last.
struct Paths {
  static constexpr std::array kAll{Path::Shared, Path::Private, Path::Queued};

  auto begin() const { return device().is_cpu() ? kAll.begin() : kAll.end() - 1; }
  auto end() const { return kAll.end(); }
};
inline constexpr Paths kPaths;

/// Collective. A new group on the world's device. Other devices than the CPU have only one path.
allstep::Group connect(Path path);

/// Collective. While it lives the world is a group on CPUs, for what only shared memory does.
class OnCpus {
 public:
  OnCpus();
  OnCpus(const OnCpus&) = delete;
  OnCpus& operator=(const OnCpus&) = delete;
  ~OnCpus();

 private:
  allstep::Group group_;
  const allstep::Group* before_;
};

/// Normal numbers in float64 on the device, the same on all ranks and devices.
Tensor normal(at::IntArrayRef shape, std::uint64_t seed);

/// This rank's rows of a batch.
struct Share {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  Tensor of(const Tensor& batch, std::int64_t dim = 0) const {
    return batch.narrow(dim, begin, count);
  }
  double weight() const { return static_cast<double>(count); }
};

/// Shares in proportion to 1, 2, 3, ... starting at rank `turn`. In odd turns the first gets
/// nothing.
Share uneven(std::int64_t rows, int turn = 0);

/// A model that is nothing but its parameters, on the device.
struct Bag : torch::nn::Module {
  Bag() = default;
  Bag(std::initializer_list<std::pair<std::string, std::vector<std::int64_t>>> shapes);

  Tensor add(const std::string& name, const Tensor& value) {
    return register_parameter(name, value);
  }
  Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
};

/// Two layers, 6 -> 19 -> 3.
struct Mlp : Bag {
  Mlp() : Bag{{"w1", {6, 19}}, {"b1", {19}}, {"w2", {19, 3}}, {"b2", {3}}} {}

  Tensor hidden(const Tensor& x) const { return (x.matmul((*this)["w1"]) + (*this)["b1"]).tanh(); }
  Tensor forward(const Tensor& x) const { return hidden(x).matmul((*this)["w2"]) + (*this)["b2"]; }
  Tensor loss(const Tensor& x) const { return (forward(x) - x.narrow(1, 0, 3)).square().mean(); }
};

/// One step of an Mlp on this rank's share of batch number `step`.
void backward_on_share(allstep::Replica& replica, const Mlp& model, int step);
Tensor batch_of(int step);

testing::AssertionResult near(const Tensor& actual, const Tensor& expected,
                              double tolerance = kExact);
testing::AssertionResult same_gradients(const torch::nn::Module& ours,
                                        const torch::nn::Module& reference,
                                        double tolerance = kExact);
/// Collective. Also that all ranks have the same bits.
testing::AssertionResult same_state(const torch::nn::Module& ours,
                                    const torch::nn::Module& reference, double tolerance = kExact);
/// Collective.
testing::AssertionResult identical_on_all_ranks(const Tensor& tensor);

/// Whether `action` throws something whose message has all the `parts`.
testing::AssertionResult throws(const std::function<void()>& action,
                                const std::vector<std::string>& parts);

/// Collective. A folder that all ranks share.
class SharedFolder {
 public:
  SharedFolder();
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

inline bool is_last_rank() { return world().rank() == world().size() - 1; }

}  // namespace testing_allstep
