// The fused LSTM and GRU cells, which LibTorch uses on every device but the CPU.

#include <ATen/ATen.h>

#include "tests/standin/launch.h"

namespace allstep::standin {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Tensor plus(const Tensor& tensor, const MaybeTensor& other) {
  return other && other->defined() ? tensor + *other : tensor;
}

std::tuple<Tensor, Tensor, Tensor> lstm_forward(const Tensor& input, const Tensor& hidden,
                                                const Tensor& cell, const MaybeTensor& input_bias,
                                                const MaybeTensor& hidden_bias) {
  const auto gates = (plus(input, input_bias) + plus(hidden, hidden_bias)).chunk(4, 1);
  const Tensor in = gates[0].sigmoid();
  const Tensor forget = gates[1].sigmoid();
  const Tensor candidate = gates[2].tanh();
  const Tensor out = gates[3].sigmoid();
  const Tensor next = forget * cell + in * candidate;
  return {out * next.tanh(), next, at::cat({in, forget, candidate, out}, 1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_backward(const MaybeTensor& hidden_gradient,
                                                 const MaybeTensor& cell_gradient,
                                                 const Tensor& cell, const Tensor& next,
                                                 const Tensor& saved, bool has_bias) {
  const auto gates = saved.chunk(4, 1);
  const Tensor from_hidden = plus(at::zeros_like(next), hidden_gradient);
  const Tensor from_cell =
      plus(at::tanh_backward(from_hidden * gates[3], next.tanh()), cell_gradient);
  const Tensor gradient = at::cat({at::sigmoid_backward(from_cell * gates[2], gates[0]),
                                   at::sigmoid_backward(from_cell * cell, gates[1]),
                                   at::tanh_backward(from_cell * gates[0], gates[2]),
                                   at::sigmoid_backward(from_hidden * next.tanh(), gates[3])},
                                  1);
  return {gradient, from_cell * gates[1], has_bias ? gradient.sum(0) : Tensor()};
}

std::tuple<Tensor, Tensor> gru_forward(const Tensor& input, const Tensor& hidden,
                                       const Tensor& state, const MaybeTensor& input_bias,
                                       const MaybeTensor& hidden_bias) {
  const auto inputs = plus(input, input_bias).chunk(3, 1);
  const auto hiddens = plus(hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (inputs[0] + hiddens[0]).sigmoid();
  const Tensor keep = (inputs[1] + hiddens[1]).sigmoid();
  const Tensor candidate = (inputs[2] + reset * hiddens[2]).tanh();
  return {candidate + keep * (state - candidate),
          at::cat({reset, keep, candidate, state, hiddens[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_backward(const Tensor& gradient,
                                                                const Tensor& saved,
                                                                bool has_bias) {
  const auto parts = saved.chunk(5, 1);
  const Tensor candidate = at::tanh_backward(gradient * (1 - parts[1]), parts[2]);
  const Tensor reset = at::sigmoid_backward(candidate * parts[4], parts[0]);
  const Tensor keep = at::sigmoid_backward(gradient * (parts[3] - parts[2]), parts[1]);
  const Tensor input = at::cat({reset, keep, candidate}, 1);
  const Tensor hidden = at::cat({reset, keep, candidate * parts[0]}, 1);
  return {input, hidden, gradient * parts[1], has_bias ? input.sum(0) : Tensor(),
          has_bias ? hidden.sum(0) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_thnn_fused_lstm_cell", on_host<lstm_forward>());
  library.impl("_thnn_fused_lstm_cell_backward_impl", on_host<lstm_backward>());
  library.impl("_thnn_fused_gru_cell", on_host<gru_forward>());
  library.impl("_thnn_fused_gru_cell_backward", on_host<gru_backward>());
}

}  // namespace allstep::standin
