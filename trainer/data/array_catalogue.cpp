#include "trainer/data/array_catalogue.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

using Role = ArrayCatalogue::Role;

constexpr std::array<std::string_view, 10> kInputWords{
    "x", "xs", "input", "inputs", "image", "images", "img", "imgs", "data", "features"};
constexpr std::array<std::string_view, 6> kTargetWords{"y",      "ys",     "label",
                                                       "labels", "target", "targets"};

Role role_of(std::string_view word) {
  return std::ranges::count(kTargetWords, word) > 0  ? Role::Targets
         : std::ranges::count(kInputWords, word) > 0 ? Role::Inputs
                                                     : Role::None;
}

/// What the name of a file or a key says.
struct Meaning {
  const PartNames* part = nullptr;
  Role role = Role::None;
  std::vector<std::string> other_words;

  explicit Meaning(const std::string& name) {
    for (const std::string& word : detail::split(lower_case(name), " _-./")) {
      if (!take(word)) other_words.push_back(word);
    }
  }

 private:
  bool take(std::string_view word) {
    if (role_of(word) != Role::None) {
      role = std::max(role, role_of(word));  // As in image_labels.
      return true;
    }
    for (const PartNames* names : {&kTrainNames, &kValidationNames, &kTestNames}) {
      for (const std::string& name : *names) {
        // Also run together, as in trainX and Xtest.
        const std::string_view rest = word.starts_with(name) ? word.substr(name.size())
                                      : word.ends_with(name)
                                          ? word.substr(0, word.size() - name.size())
                                          : word;
        if (!rest.empty() && role_of(rest) == Role::None) continue;
        part = names;
        role = std::max(role, role_of(rest));
        return true;
      }
    }
    return false;
  }
};

}  // namespace

ArrayCatalogue::ArrayCatalogue(const std::vector<Path>& files, Path unpack_folder)
    : unpack_folder_(std::move(unpack_folder)) {
  for (const Path& file : files) {
    const std::string extension = lower_case(file.extension());
    const Meaning meaning(file.stem());
    const Listed whole{file, nullptr, "", meaning.part, meaning.role};
    if (extension == ".npy") entries_.push_back(whole);
    if (extension == ".npz") add_archive(whole);
  }
}

void ArrayCatalogue::add_archive(const Listed& whole) {
  const auto archive = std::make_shared<const Npz>(short_path(whole.file), Bytes::map(whole.file));
  const std::vector<std::string>& keys = archive->keys();
  // What numpy.savez(file, x, y) writes. Of more arrays, the order is anybody's guess.
  const bool unnamed_pair = keys == std::vector<std::string>{"arr_0", "arr_1"};
  for (const std::string& key : keys) {
    const Meaning meaning(key);
    Listed entry{whole.file, archive, key, meaning.part ? meaning.part : whole.part};
    if (keys.size() == 1 && whole.role != Role::None) {
      entry.role = whole.role;
    } else if (unnamed_pair && whole.role != Role::Targets) {
      entry.role = key == "arr_0" ? Role::Inputs : Role::Targets;
    } else if (meaning.other_words.empty()) {  // Not target_names.
      entry.role = meaning.role != Role::None ? meaning.role : Role::Inputs;
    }
    entries_.push_back(std::move(entry));
  }
}

std::string ArrayCatalogue::Listed::name() const {
  return file.filename().string() + (archive ? "[" + in_quotes(key) + "]" : "");
}

std::string ArrayCatalogue::contents() const {
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), &Listed::name);
  return some_of(names);
}

const ArrayCatalogue::Listed* ArrayCatalogue::find(const PartNames* part, Role role) const {
  const Listed* found = nullptr;
  for (const Listed& entry : entries_) {
    if (entry.part != part || entry.role != role) continue;
    if (found != nullptr) {
      refuse("both ", found->name(), " and ", entry.name(), " could be the ",
             part ? part->front() + " " : "", role == Role::Inputs ? "inputs" : "targets",
             "; keep one data set in a folder or file");
    }
    found = &entry;
  }
  return found;
}

std::optional<Arrays> ArrayCatalogue::open(const PartNames* part, bool labelled) const {
  const Listed* inputs = find(part, Role::Inputs);
  const Listed* targets = labelled ? find(part, Role::Targets) : nullptr;
  if (inputs == nullptr && targets == nullptr) return std::nullopt;
  if (inputs == nullptr || (labelled && targets == nullptr)) {
    refuse((inputs ? inputs : targets)->name(), " has no ", inputs ? "targets" : "inputs",
           " to go with it among ", contents(), "; call them ", part ? part->front() + "_" : "",
           inputs ? "y" : "x");
  }
  return Arrays{open_entry(*inputs), targets ? std::optional(open_entry(*targets)) : std::nullopt};
}

Array ArrayCatalogue::open_entry(const Listed& entry) const {
  return entry.archive ? entry.archive->open(entry.key, unpack_folder_)
                       : parse_npy(short_path(entry.file), Bytes::map(entry.file));
}

std::vector<Path> files_in(const Path& folder) {
  std::vector<Path> files;
  for (const auto& entry : list_folder(folder)) {
    if (!is_folder(entry.path())) files.push_back(entry.path());
  }
  return files;
}

std::vector<Path> with_its_targets(const Path& inputs) {
  std::vector<Path> files{inputs};
  const Meaning mine(inputs.stem());
  if (mine.role != Role::Inputs) return files;
  for (Path& file : files_in(inputs.has_parent_path() ? inputs.parent_path() : ".")) {
    const Meaning theirs(file.stem());
    if (file.extension() == inputs.extension() && theirs.role == Role::Targets &&
        theirs.part == mine.part && theirs.other_words == mine.other_words) {
      files.push_back(std::move(file));
    }
  }
  return files;
}

}  // namespace allstep::trainer
