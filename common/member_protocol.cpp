#include "common/member_protocol.h"

#include <type_traits>

#include "common/wire.h"

namespace allstep::detail {
namespace {

constexpr const char* kMemberEvent = "member";

template <typename Record>
std::string pack_record(const Record& record) {
  std::string bytes;
  const auto put = [&]<typename Field>(const Field& field) {
    if constexpr (std::is_arithmetic_v<Field>) {
      wire::append(bytes, static_cast<int>(field));
    } else {
      std::string list;
      for (const int number : field) wire::append(list, number);
      wire::append(bytes, list);
    }
  };
  std::apply([&](const auto&... field) { (put(field), ...); }, Record::fields(record));
  return bytes;
}

template <typename Record>
std::optional<Record> read_record(wire::Reader& reader) {
  const auto get = [&]<typename Field>(Field& field) {
    if constexpr (std::is_arithmetic_v<Field>) {
      field = static_cast<Field>(reader.number<int>());
    } else {
      for (wire::Reader list(reader.view()); list.more();) field.push_back(list.number<int>());
    }
  };
  Record record;
  std::apply([&](auto&... field) { (get(field), ...); }, Record::fields(record));
  return reader.ok() ? std::optional(record) : std::nullopt;
}

}  // namespace

bool MemberRequest::is_valid() const {
  return rank >= 0 && kind >= kRegroup && kind <= kDone && generation >= 0 && wait_ms >= 0 &&
         culprit >= -1;
}

StatusReport MemberRequest::as_report() const {
  return {kMemberEvent, {{"request", pack_record(*this)}}};
}

std::optional<MemberRequest> MemberRequest::in(const StatusReport& report) {
  if (report.event != kMemberEvent || !report.fields.contains("request")) return std::nullopt;
  wire::Reader reader(report.fields.at("request"));
  const auto request = read_record<MemberRequest>(reader);
  return request && request->is_valid() ? request : std::nullopt;
}

std::string MemberView::pack() const { return pack_record(*this); }

std::optional<MemberView> MemberView::take(std::string& bytes) {
  wire::Reader reader(bytes);
  auto view = read_record<MemberView>(reader);
  if (view) bytes.erase(0, bytes.size() - reader.rest().size());
  return view;
}

}  // namespace allstep::detail
