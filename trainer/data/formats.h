#pragma once

#include "trainer/data/dataset.h"

// open_dataset() and open_input() for each data.format.
namespace allstep::trainer {

Dataset open_arrays(const DataContext& context);
Dataset open_arrays(const DataContext& context, const Signature& signature, const Path& path,
                    bool labelled);

Dataset open_images(const DataContext& context);
Dataset open_images(const DataContext& context, const Signature& signature, const Path& path,
                    bool labelled);

Dataset open_text(const DataContext& context);
Dataset open_text(const DataContext& context, const Signature& signature, const Path& path,
                  bool labelled);

Dataset open_table(const DataContext& context);
Dataset open_table(const DataContext& context, const Signature& signature, const Path& path,
                   bool labelled);

/// Which of so many training samples data.validation holds out. Only train.seed decides.
std::vector<bool> choose_held_out(const Config& config, std::int64_t size);

/// Throws unless data.tokenizer is the one that a model was trained with, if that is known.
void require_trained_tokenizer(const DataContext& context, const Signature& trained);

/// What people call the files or folders of a part.
using PartNames = std::vector<std::string>;
inline const PartNames kTrainNames{"train", "training"};
inline const PartNames kValidationNames{"val", "valid", "validation"};
inline const PartNames kTestNames{"test", "testing", "t10k"};

/// The largest of an array's labels or token ids, which must be whole numbers from 0 to `end - 1`.
/// `noun` and `advice` go into the message about one that is not.
std::int64_t check_ids(const Array& ids, std::int64_t end, std::string_view noun,
                       std::string_view advice);

/// "a, b, c", and of a long list how many more there are.
std::string some_of(const std::vector<std::string>& items);

/// Calls `action` with the slot's float or double pointer.
template <typename Action>
void with_reals(Slot slot, const Action& action) {
  std::holds_alternative<float*>(slot) ? action(std::get<float*>(slot))
                                       : action(std::get<double*>(slot));
}

}  // namespace allstep::trainer
