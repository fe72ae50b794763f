// fp32 matrix products in which one size is as small as a LoRA rank. BLAS libraries pack their
// operands first, which costs such a product more than its arithmetic.
#pragma once

#include <algorithm>
#include <cstring>

#include "work.h"

// out (+)= left @ right. Only `left` may have gaps between the elements of a row.
struct Product {
  float* out;
  const float *left, *right;
  long long rows, depth, columns;
  long long out_pitch, left_pitch, left_step, right_pitch;
  int adds;
};

constexpr int kPanelRows = 8, kPanelColumns = 96;

// Each sum runs over the depth in order, so no blocking changes a bit.
template <int kRows, int kVectors, typename Vector>
INLINE void multiply_block(const Product& p, int64_t row, int64_t column) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  Vector sums[kRows][kVectors] = {}, terms[kVectors];
  const float *left = p.left + row * p.left_pitch, *right = p.right + column;
  for (int64_t k = 0; k < p.depth; ++k, left += p.left_step, right += p.right_pitch) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) std::memcpy(terms + j, right + j * kLanes, sizeof(Vector));
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] += left[i * p.left_pitch] * terms[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      float* out = p.out + (row + i) * p.out_pitch + column + j * kLanes;
      if (p.adds) std::memcpy(terms, out, sizeof(Vector)), sums[i][j] += terms[0];
      std::memcpy(out, &sums[i][j], sizeof(Vector));
    }
  }
}

// As wide as registers allow, and then ever narrower for the columns that are left.
template <int kLanes, int kVectors, int kRows>
INLINE void multiply_columns(const Product& p, int64_t first_row, int64_t column, int64_t end) {
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  const int64_t last_row = std::min<int64_t>(first_row + kPanelRows, p.rows);
  for (; column + kLanes * kVectors <= end; column += kLanes * kVectors) {
    int64_t row = first_row;
    for (; row + kRows <= last_row; row += kRows) {
      multiply_block<kRows, kVectors, Vector>(p, row, column);
    }
    for (; row < last_row; ++row) multiply_block<1, kVectors, Vector>(p, row, column);
  }
  if constexpr (kVectors > 1) {
    multiply_columns<kLanes, 1, kPanelRows>(p, first_row, column, end);
  } else if constexpr (kLanes > 1) {
    multiply_columns<kLanes == 4 ? 1 : kLanes / 2, 1, kPanelRows>(p, first_row, column, end);
  }
}

struct Multiply {
  template <Isa kIsa>
  static INLINE void run(const Product& p, int64_t row, int64_t column) {
    const int64_t end = std::min<int64_t>(column + kPanelColumns, p.columns);
    multiply_columns<kLanesOf<kIsa>, 2, kIsa == Isa::kAvx512 ? 8 : 4>(p, row, column, end);
  }
};
