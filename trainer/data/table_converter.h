#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "trainer/report/text.h"

// The Python package converts tables into arrays. This is what it is asked, and what it answers.
namespace allstep::trainer {

struct TableRequest {
  /// Where the arrays go. Of the processes that share the folder, one makes them.
  Path cache;
  /// The table to read in place of the config's, or empty.
  Path input;
  /// False for a table that is only to be predicted.
  bool labelled = true;
  /// Signature::table of a trained model. If it is empty, the training rows are learnt from.
  std::string learnt;
  /// Which of so many rows data.validation holds out.
  std::function<std::vector<bool>(std::int64_t)> choose_held_out;
};

struct ConvertedTable {
  /// Holds the arrays that allstep/_trainer/tables/arrays.py lists.
  Path folder;
  std::string learnt;
  /// For each stored feature, how many one-hot inputs it becomes, or 0 if it is an input itself.
  std::vector<std::int64_t> widths;
  std::vector<std::string> class_names;
  double label_mean = 0;
  double label_std = 1;
  /// By split, where the images' paths start.
  std::map<std::string, Path> image_folders;
  std::string description;
  std::vector<std::string> warnings;
};

using TableConverter = std::function<ConvertedTable(const TableRequest&)>;

}  // namespace allstep::trainer
