// fp32 matrix products in which one size is as small as a LoRA rank. BLAS libraries pack their
// operands first, which costs such a product more than its arithmetic.
#pragma once

#include <algorithm>
#include <utility>

#include "prefetch.h"

// out (+)= left @ right. Only `left` may have gaps between the elements of a row.
struct Product {
  float* out;
  const float *left, *right;
  long long rows, depth, columns;
  long long out_pitch, left_pitch, left_step, right_pitch;
  int adds;
};

constexpr int kPanelRows = 16, kPanelColumns = 96;

template <int kLanes>
struct Vectors {
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  typedef Vector InMemory __attribute__((aligned(4), may_alias));

  static INLINE InMemory* at(float* x) { return reinterpret_cast<InMemory*>(x); }
  static INLINE const InMemory* at(const float* x) { return reinterpret_cast<const InMemory*>(x); }

  // Takes the lanes of `a` and `b` in turn, from lane `kFirst` on.
  template <int kFirst, typename V, int... kLane>
  static INLINE void interleave(const V& a, const V& b, V& out,
                                std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    out = __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
    out = __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
  }

  // Interleaving the two halves of a square matrix, once for each bit of its size, transposes it.
  template <typename V>
  static INLINE void transpose(V (&rows)[kLanes]) {
    constexpr int kHalf = kLanes / 2;
    constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
    UNROLLED for (int bit = 0; bit < __builtin_ctz(kLanes); ++bit) {
      V mixed[kLanes];
      UNROLLED for (int i = 0; i < kHalf; ++i) {
        interleave<0>(rows[i], rows[i + kHalf], mixed[2 * i], kAll);
        interleave<kHalf>(rows[i], rows[i + kHalf], mixed[2 * i + 1], kAll);
      }
      UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
  }
};

// Each sum runs over the depth in order, so no blocking changes a bit.
template <int kRows, int kVectors, int kLanes>
INLINE void multiply_block(const Product& p, int64_t row, int64_t column) {
  using V = Vectors<kLanes>;
  typename V::Vector sums[kRows][kVectors] = {}, terms[kVectors];
  const float *left = p.left + row * p.left_pitch, *right = p.right + column;
  // A deep `right` is not in the cache, and its rows are too far apart for Intel's prefetcher.
  const int64_t ahead = kPrefetches && p.depth > 32 ? 8 * p.right_pitch : 0;
  for (int64_t k = 0; k < p.depth; ++k, left += p.left_step, right += p.right_pitch) {
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      __builtin_prefetch(right + j * kLanes + ahead);
      terms[j] = *V::at(right + j * kLanes);
    }
    UNROLLED for (int i = 0; i < kRows; ++i) {
      UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] += left[i * p.left_pitch] * terms[j];
    }
  }
  float* out = p.out + row * p.out_pitch + column;
  UNROLLED for (int i = 0; i < kRows; ++i, out += p.out_pitch) {
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      prefetch(out + j * kLanes + kPanelColumns, 1);
      if (p.adds) sums[i][j] += *V::at(out + j * kLanes);
      *V::at(out + j * kLanes) = sums[i][j];
    }
  }
}

// Where the columns are too few to fill a vector, the rows fill it, and `left` is transposed.
template <int kLanes, int kColumns>
INLINE void multiply_transposed(const Product& p, int64_t row, int64_t column) {
  using V = Vectors<kLanes>;
  typename V::Vector sums[kColumns] = {}, terms[kLanes];
  const float *left = p.left + row * p.left_pitch, *right = p.right + column;
  for (int64_t k = 0; k < p.depth; k += kLanes) {
    const float* source = left + k;
    UNROLLED for (int i = 0; i < kLanes; ++i, source += p.left_pitch) {
      prefetch(source + 64, 1);
      terms[i] = *V::at(source);
    }
    V::transpose(terms);
    // Unrolled, this loop would need more pointers than there are registers.
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i, right += p.right_pitch) {
      UNROLLED for (int j = 0; j < kColumns; ++j) sums[j] += terms[i] * right[j];
    }
  }
  float totals[kColumns][kLanes];
  UNROLLED for (int j = 0; j < kColumns; ++j) *V::at(totals[j]) = sums[j];
  for (int i = 0; i < kLanes; ++i) {
    float* out = p.out + (row + i) * p.out_pitch + column;
    for (int j = 0; j < kColumns; ++j) out[j] = p.adds ? totals[j][i] + out[j] : totals[j][i];
  }
}

// As wide as registers allow, and then ever narrower for the columns that are left.
template <Isa kIsa, int kLanes, int kVectors, int kRows>
INLINE void multiply_columns(const Product& p, int64_t first_row, int64_t column, int64_t end) {
  constexpr int kFull = kLanesOf<kIsa>;
  const int64_t last_row = std::min<int64_t>(first_row + kPanelRows, p.rows);
  for (; column + kLanes * kVectors <= end; column += kLanes * kVectors) {
    int64_t row = first_row;
    if constexpr (1 < kLanes && kLanes < kFull) {
      const bool can_transpose = p.left_step == 1 && p.depth % kFull == 0;
      for (; can_transpose && row + kFull <= last_row; row += kFull) {
        multiply_transposed<kFull, kLanes>(p, row, column);
      }
    }
    for (; row + kRows <= last_row; row += kRows) {
      multiply_block<kRows, kVectors, kLanes>(p, row, column);
    }
    for (; row < last_row; ++row) multiply_block<1, kVectors, kLanes>(p, row, column);
  }
  if constexpr (kVectors > 1) {
    multiply_columns<kIsa, kLanes, 1, 8>(p, first_row, column, end);
  } else if constexpr (kLanes > 1) {
    multiply_columns<kIsa, kLanes == 4 ? 1 : kLanes / 2, 1, 8>(p, first_row, column, end);
  }
}

struct Multiply {
  template <Isa kIsa>
  static INLINE void run(const Product& p, int64_t row, int64_t column) {
    const int64_t end = std::min<int64_t>(column + kPanelColumns, p.columns);
    if constexpr (kIsa == Isa::kAvx512) {
      multiply_columns<kIsa, 16, 3, 8>(p, row, column, end);
    } else {
      multiply_columns<kIsa, kLanesOf<kIsa>, 2, 4>(p, row, column, end);
    }
  }
};
