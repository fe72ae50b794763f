// Gives each element the value of its row or column: Adam-mini's inverse denominators.
#pragma once

#include <algorithm>

#include "work.h"

// Walks a chunk's elements in order, so that only the first one costs a division.
class LineValues {
 public:
  INLINE LineValues(const Chunk& chunk, const double* by_line)
      : by_rows_(chunk.variant.axis == Axis::kRows), width_(chunk.row.width) {
    if (chunk.variant.axis == Axis::kNone) return;
    const Row& row = chunk.row;
    const int64_t first = row.start + chunk.begin;
    values_ = by_line + row.lines_at + (by_rows_ ? first / width_ - row.first_line : 0);
    column_ = first % width_;
  }

  // Writes the values of the next `count` elements.
  template <typename T>
  INLINE void take(int count, T* out) {
    // Where `count` is a constant, this case needs no loop.
    if (column_ + count <= width_) return take_from_row(count, out);
    for (int done = 0, part; done < count; done += part) {
      part = int(std::min<int64_t>(count - done, width_ - column_));
      take_from_row(part, out + done);
    }
  }

 private:
  template <typename T>
  INLINE void take_from_row(int count, T* out) {
    if (by_rows_) {
      std::fill_n(out, count, T(*values_));
    } else {
      for (int i = 0; i < count; ++i) out[i] = T(values_[column_ + i]);
    }
    column_ += count;
    if (column_ == width_) column_ = 0, values_ += by_rows_;
  }

  const bool by_rows_;
  const int64_t width_;
  const double* values_ = nullptr;
  int64_t column_ = 0;
};
