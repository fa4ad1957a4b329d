#include "trainer/data/file_kind.h"

#include "common/file_kind.h"
#include "trainer/report/text.h"

namespace allstep::trainer {
namespace {

[[noreturn]] void refuse_as(const std::string& name, const detail::FileKind& kind,
                            std::string_view wanted) {
  using enum detail::FileKind::Family;
  const std::string_view remedy =
      detail::remedy_for(kind.family)
          .value_or(kind.family == Zip   ? "if it is a .npz file, call it so"
                    : kind.family == Npy ? "call it so"
                                         : "load it in Python, and save it again");
  if (kind.family == LfsPointer) refuse(name, " is ", kind.name, ", not the file itself; ", remedy);
  refuse(name, " is not ", wanted, ": it is ", kind.name, "; ", remedy);
}

}  // namespace

void refuse_lfs_pointer(const std::string& name, std::string_view content) {
  const auto kind = detail::kind_of_file(content);
  if (kind && kind->family == detail::FileKind::Family::LfsPointer) refuse_as(name, *kind, {});
}

void refuse_known_kinds(const std::string& name, std::string_view content,
                        std::string_view wanted) {
  if (const auto kind = detail::kind_of_file(content); kind && kind->sure)
    refuse_as(name, *kind, wanted);
}

void refuse_kind(const std::string& name, std::string_view content, std::string_view wanted) {
  if (const auto kind = detail::kind_of_file(content)) refuse_as(name, *kind, wanted);
  refuse(name, " is not ", wanted, content.empty() ? ": it is empty" : "");
}

}  // namespace allstep::trainer
