#include "common/member_protocol.h"

#include "common/wire.h"

namespace allstep::detail {
namespace {

constexpr const char* kMemberEvent = "member";

}  // namespace

bool MemberRequest::is_valid() const {
  return rank >= 0 && kind >= kRegroup && kind <= kStart && generation >= 0 && wait_ms >= 0 &&
         culprit >= -1;
}

StatusReport MemberRequest::as_report() const {
  return {kMemberEvent, {{"request", wire::pack(*this)}}};
}

std::optional<MemberRequest> MemberRequest::in(const StatusReport& report) {
  if (report.event != kMemberEvent || !report.fields.contains("request")) return std::nullopt;
  wire::Reader reader(report.fields.at("request"));
  const auto request = reader.record<MemberRequest>();
  return reader.ok() && request.is_valid() ? std::optional(request) : std::nullopt;
}

std::string MemberView::pack() const { return wire::pack(*this); }

std::optional<MemberView> MemberView::take(std::string& bytes) {
  wire::Reader reader(bytes);
  auto view = reader.record<MemberView>();
  if (!reader.ok()) return std::nullopt;
  bytes.erase(0, bytes.size() - reader.rest().size());
  return view;
}

}  // namespace allstep::detail
