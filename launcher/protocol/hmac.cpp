#include "launcher/protocol/hmac.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace allstep::launcher {
namespace {

using Word = std::uint32_t;
using State = std::array<Word, 8>;
using Schedule = std::array<Word, 64>;

constexpr std::size_t kBlock = 64;

/// FIPS 180-4's constants: the first 32 fraction bits of the roots of the first primes.
template <typename Words>
Words root_fractions(int degree) {
  Words words{};
  std::vector<int> primes;
  for (int number = 2; primes.size() < words.size(); ++number) {
    if (std::ranges::any_of(primes, [&](int prime) { return number % prime == 0; })) continue;
    const double root = std::pow(number, 1.0 / degree);
    words[primes.size()] = static_cast<Word>(std::ldexp(root - std::floor(root), 32));
    primes.push_back(number);
  }
  return words;
}

void compress(State& state, std::string_view block) {
  using std::rotr;
  static const auto kRoundConstants = root_fractions<Schedule>(3);
  Schedule schedule{};
  for (std::size_t i = 0; i < kBlock; ++i) {
    schedule[i / 4] = schedule[i / 4] << 8 | static_cast<unsigned char>(block[i]);
  }
  for (std::size_t i = 16; i < schedule.size(); ++i) {
    const Word far = schedule[i - 15];
    const Word near = schedule[i - 2];
    schedule[i] = schedule[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + schedule[i - 7] +
                  (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  State work = state;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = work;
    const Word first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                       kRoundConstants[i] + schedule[i];
    const Word second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    work = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += work[i];
}

void append_big_endian(std::string& bytes, std::uint64_t value, int size) {
  while (size-- > 0) bytes += static_cast<char>(value >> (8 * size));
}

std::string sha256(std::string text) {
  const std::uint64_t bits = text.size() * 8;
  text += '\x80';
  while (text.size() % kBlock != kBlock - 8) text += '\0';
  append_big_endian(text, bits, 8);
  static const auto kInitialState = root_fractions<State>(2);
  State state = kInitialState;
  for (std::size_t at = 0; at < text.size(); at += kBlock) {
    compress(state, std::string_view(text).substr(at, kBlock));
  }
  std::string digest;
  for (const Word word : state) append_big_endian(digest, word, 4);
  return digest;
}

}  // namespace

std::string hmac(std::string_view key, std::string_view text) {
  const auto padded_key = [&](char mask) {
    std::string block = key.size() > kBlock ? sha256(std::string(key)) : std::string(key);
    block.resize(kBlock);
    for (char& byte : block) byte = static_cast<char>(byte ^ mask);
    return block;
  };
  return sha256(padded_key(0x5c) + sha256(padded_key(0x36).append(text)));
}

bool same_digest(std::string_view one, std::string_view other) {
  if (one.size() != other.size()) return false;
  int difference = 0;
  for (std::size_t i = 0; i < one.size(); ++i) difference |= one[i] ^ other[i];
  return difference == 0;
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text += kDigits[byte >> 4 & 15];
    text += kDigits[byte & 15];
  }
  return text;
}

}  // namespace allstep::launcher
