#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/dataset.h"

namespace allstep::trainer {

struct Picture {
  std::string name;  ///< Its path below the folder.
  std::int64_t label = 0;
  std::uintmax_t bytes = 0;                  ///< As the rank that listed it saw it.
  std::filesystem::file_time_type modified;  ///< As the rank that listed it saw it.
};

struct Listing {
  Path folder;
  std::vector<Picture> pictures;
};

/// Goes by the extension, and by the content if there is none.
bool is_picture(const Path& file);

/// Collective, and each class is listed by one rank. With `learn`, the classes are those that it
/// finds.
Listing list_classes(const DataContext& context, const Path& folder,
                     std::vector<std::string>& classes, bool learn,
                     std::vector<std::string>& warnings);

/// Collective. One file, or all pictures below a folder.
Listing list_unlabelled(const DataContext& context, const Path& path,
                        std::vector<std::string>& warnings);

}  // namespace allstep::trainer
