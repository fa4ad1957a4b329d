// Times MPI_Allreduce the way allstep-bench times a backend, with no allstep code in between.

#include <mpi.h>

#include <climits>
#include <cxxopts.hpp>

#include "benchmarks/collectives/harness.h"

namespace allstep::bench {
namespace {

class BareMpi final : public Subject {
 public:
  BareMpi(std::size_t bytes, int rank, int ranks)
      : values_(bytes / sizeof(float)), rank_(rank), ranks_(ranks) {}

  void fill(int round) override { bench::fill(values_, rank_, round); }
  void check(int round) override { bench::check(values_, ranks_, round); }
  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }
  void all_reduce() override {
    MPI_Allreduce(MPI_IN_PLACE, values_.data(), values_.size(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  void take_slowest(std::vector<double>& seconds) override {
    MPI_Allreduce(MPI_IN_PLACE, seconds.data(), seconds.size(), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
  }

 private:
  std::vector<float> values_;
  int rank_;
  int ranks_;
};

void run(int argc, char** argv) {
  cxxopts::Options options("mpirun -n N bare_mpi", "Times MPI_Allreduce on float32.");
  auto add = options.add_options();
  add("bytes", "Sizes", cxxopts::value<std::string>()->default_value(kDefaultSizes));
  add("rounds", "Timed rounds per size", cxxopts::value<std::uint16_t>()->default_value("0"));
  add("json", "Print a JSON object per size");
  const auto flags = options.parse(argc, argv);
  const auto sizes = parse_sizes(flags["bytes"].as<std::string>());
  if (std::ranges::max(sizes) / sizeof(float) > INT_MAX) {
    throw UsageError("MPI_Allreduce takes fewer than 2^31 elements");
  }

  int rank = 0;
  int ranks = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  Report report("bare-mpi", "ordinary", ranks, flags["json"].as<bool>());
  for (const std::size_t bytes : sizes) {
    BareMpi subject(bytes, rank, ranks);
    const double seconds = median_seconds(subject, bytes, flags["rounds"].as<std::uint16_t>());
    if (rank == 0) report.add(bytes, seconds);
  }
  MPI_Finalize();
}

}  // namespace
}  // namespace allstep::bench

int main(int argc, char** argv) {
  try {
    allstep::bench::run(argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "bare_mpi: " << error.what() << '\n';
    return 1;
  }
}
