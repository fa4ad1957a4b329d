#include "trainer/report/tensorboard.h"

#include <bit>
#include <chrono>

namespace allstep::trainer {
namespace {

// The few Protocol Buffers fields of event.proto and summary.proto that scalars need.
enum Field : std::uint8_t {
  WallTime = 1,
  Step = 2,
  FileVersion = 3,
  Summary = 5,
  SessionLog = 7,
  SummaryValue = 1,
  ValueTag = 1,
  SimpleValue = 2,
  SessionStatus = 1
};
enum WireType : std::uint8_t { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };
constexpr int kSessionStart = 1;

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

template <typename Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (std::size_t i = 0; i < sizeof(value); ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string field(Field number, WireType type, const std::string& content) {
  return varint(number * 8 + type) + (type == Delimited ? varint(content.size()) : "") + content;
}

/// CRC-32C, rotated and offset as TFRecord files have it.
std::string masked_checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return little_endian<std::uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// TensorBoard reads the files in the order of their names.
File create(const Path& folder) {
  make_folder(folder);
  return open_to_append(
      folder / concat("events.out.tfevents.", std::to_string(wall_time()), EventFile::kSuffix));
}

}  // namespace

EventFile::EventFile(const Path& folder, std::int64_t done) : file_(create(folder)) {
  write_event(0, field(FileVersion, Delimited, "brain.Event:2"));
  write_event(done + 1,
              field(SessionLog, Delimited, field(SessionStatus, Varint, varint(kSessionStart))));
}

void EventFile::write(const Record& record) {
  std::string values;
  for (const auto& [name, figure] : record.figures) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(figure));
    values += field(SummaryValue, Delimited,
                    field(ValueTag, Delimited, record.event + "/" + name) +
                        field(SimpleValue, Fixed32, little_endian(bits)));
  }
  write_event(record.step, field(Summary, Delimited, values));
}

void EventFile::write_event(std::int64_t step, const std::string& fields) {
  const std::string event =
      field(WallTime, Fixed64, little_endian(std::bit_cast<std::uint64_t>(wall_time()))) +
      field(Step, Varint, varint(step)) + fields;
  const std::string length = little_endian<std::uint64_t>(event.size());
  const std::int64_t before = file_.size();
  try {
    file_.write(length + masked_checksum(length) + event + masked_checksum(event));
  } catch (const InputError&) {
    file_.truncate(before);  // TensorBoard reads nothing beyond a broken record.
    throw;
  }
}

}  // namespace allstep::trainer
