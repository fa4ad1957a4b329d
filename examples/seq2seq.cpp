// An encoder-decoder that learns to pronounce English words, from the CMU Pronouncing Dictionary.
//
// It returns lists, on which DataParallel's gather throws. Its loss is a mean over sounds, so that
// is the weight. Teacher forcing is decided for the whole batch, so it draws from the shared
// stream.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>
#include <sstream>

#include "example.h"

namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr const char* kDictionary = "/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict";
constexpr std::int64_t kTraining = 20000;
constexpr std::int64_t kHeldOut = 500;
constexpr std::int64_t kWidth = 64;
constexpr std::int64_t kEnd = 0;
constexpr std::int64_t kPadding = -100;  // What cross-entropy ignores.

/// A random choice of the dictionary's words.
struct Dictionary {
  Dictionary() {
    std::ifstream file(kDictionary);
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) {
      if (line.find('(') == std::string::npos) lines.push_back(line);  // No second pronunciations.
    }
    if (std::ssize(lines) < kTraining + kHeldOut) {
      throw std::runtime_error(std::string("cannot read ") + kDictionary +
                               ": install pocketsphinx-en-us");
    }
    for (const Tensor& line :
         torch::randperm(std::ssize(lines)).slice(0, 0, kTraining + kHeldOut).unbind()) {
      add(std::istringstream(lines[line.item<std::int64_t>()]));
    }
  }

  void add(std::istringstream line) {
    std::string& word = words.emplace_back();
    line >> word;
    // Backwards, so that the encoder ends where the decoder starts.
    letters.push_back(
        torch::tensor(std::vector<std::uint8_t>(word.rbegin(), word.rend())).to(torch::kLong));
    std::vector<std::int64_t> numbers;
    for (std::string sound; line >> sound;) {
      numbers.push_back(std::ranges::find(sound_names, sound) - sound_names.begin());
      if (numbers.back() == std::ssize(sound_names)) sound_names.push_back(sound);
    }
    numbers.push_back(kEnd);
    sounds.push_back(torch::tensor(numbers));
  }

  std::vector<std::string> words;
  std::vector<Tensor> letters;
  std::vector<Tensor> sounds;
  std::vector<std::string> sound_names{"."};
};

struct Decoded {
  std::vector<Tensor> logits;  ///< One per position.
  std::vector<Tensor> guesses;
};

struct Pronouncer : nn::Module {
  explicit Pronouncer(std::int64_t sounds)
      : sound_embedding(register_module("sounds", nn::Embedding(sounds, kWidth))),
        head(register_module("head", nn::Linear(kWidth, sounds))) {}

  Decoded forward(const allstep::PaddedBatch& letters, const Tensor& sounds,
                  const std::function<bool()>& force) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(
        letter_embedding(letters.data.to(sounds.device())), letters.lengths, true, false);
    Tensor state = std::get<1>(encoder->forward_with_packed_input(packed))[0];
    Tensor previous = sounds.new_full({sounds.size(0)}, kEnd);
    Decoded decoded;
    for (const Tensor& truth : sounds.unbind(1)) {
      state = decoder(sound_embedding(previous), state);
      decoded.logits.push_back(head(state));
      decoded.guesses.push_back(decoded.logits.back().argmax(1));
      previous = force() ? truth.clamp_min(kEnd) : decoded.guesses.back();
    }
    return decoded;
  }

  nn::Embedding letter_embedding = register_module("letters", nn::Embedding(256, kWidth));
  nn::GRU encoder = register_module("encoder", nn::GRU(kWidth, kWidth));
  nn::Embedding sound_embedding;
  nn::GRUCell decoder = register_module("decoder", nn::GRUCell(kWidth, kWidth));
  nn::Linear head;
};

double train(const allstep::Group& group, std::int64_t steps) {
  const Dictionary data;
  Pronouncer model(std::ssize(data.sound_names));
  allstep::Replica replica(group, model);
  allstep::Adam optimizer(replica, {.lr = 0.01});
  const auto decode = [&](const example::Indices& share, const std::function<bool()>& force) {
    std::vector<Tensor> letters;
    std::vector<Tensor> sounds;
    for (const std::int64_t index : share) {
      letters.push_back(data.letters[index]);
      sounds.push_back(data.sounds[index]);
    }
    const Tensor truth = allstep::pad_collate(sounds, kPadding).data.to(group.device());
    const Decoded decoded = model.forward(allstep::pad_collate(letters), truth, force);
    return std::pair(torch::cross_entropy_loss(torch::stack(decoded.logits, 2), truth), decoded);
  };

  const allstep::DistributedSampler sampler(group, kTraining, {.batch_size = 50});
  const auto mostly = [&] {
    return torch::rand({}, replica.shared_generator()).item<double>() < 0.8;
  };
  for (const auto& share : example::shares(sampler, steps)) {
    optimizer.zero_grad();
    share.empty() ? replica.skip() : replica.backward(decode(share, mostly).first);
    replica.clip_grad_norm(1);
    optimizer.step();
  }

  const torch::NoGradGuard no_grad;
  const auto share = example::held_out(group, kTraining, kHeldOut);
  allstep::List lines;
  for (const Tensor& guess :
       torch::stack(decode(share, [] { return false; }).second.guesses, 1).cpu().unbind()) {
    const std::int64_t index = share[lines.size()];
    std::string line = data.words[index] + ":";
    for (const Tensor& sound : guess.slice(0, 0, data.sounds[index].size(0)).unbind()) {
      if (sound.item<std::int64_t>() == kEnd) break;
      line += " " + data.sound_names[sound.item<std::int64_t>()];
    }
    lines.emplace_back(line);
  }
  const allstep::Value all = allstep::gather(group, lines, {.to = 0, .indices = share});
  for (std::size_t word = 0; word < 5 && group.rank() == 0; ++word) {
    std::cout << all[word].as<std::string>() << '\n';
  }

  std::int64_t sounds = 0;
  for (const std::int64_t index : share) sounds += data.sounds[index].size(0);
  allstep::Metrics metrics(group);
  metrics.add("loss", decode(share, [] { return true; }).first, sounds);
  return metrics.compute()["loss"].value;
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 400, train); }
