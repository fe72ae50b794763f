// The work table and the numbers of the formats. kernels/work.py and formats/ define both.
#pragma once

#include <cstdint>

// Code is inlined into functions that name an instruction set, and vectorised there.
#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define FOR_TILE(i) _Pragma("omp simd") for (int i = 0; i < kTile; ++i)
#define UNROLLED _Pragma("GCC unroll 16")
// The next loop's iterations write nothing that another reads.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define AVX2 __attribute__((target("avx2,f16c,fma")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,fma")))

// A tile is one block of a scaled format.
constexpr int kTile = 256;

enum class Isa { kBaseline, kAvx2, kAvx512 };
template <Isa kIsa>
constexpr int kLanesOf = kIsa == Isa::kAvx512 ? 16 : kIsa == Isa::kAvx2 ? 8 : 4;

enum class Dtype : int { kFp32, kBf16, kFp16, kFp64 };
enum class Formula : int { kAdam, kAmsgrad, kLion, kSgd, kSgdMomentum, kHold };
enum class Axis : int { kNone, kRows, kColumns };
enum class Master : int { kNone, kFp32, kFp16, kRemainder, kRemainder8 };
enum class Code : int { kInt8, kInt4, kFp8 };
enum class Moment : int {
  kWide,
  kBf16First,
  kBf16Second,
  kFp16First,
  kFp16Second,
  kFp8First,
  kFp8Second,
  kInt8First,
  kInt8Second,
};

struct Stored {
  char* codes;
  float* scales;
};

struct Operands {
  char* grad;
  char* weight;
  Stored master, first, second, second_max;
};

struct Row {
  Operands operands;
  Stored average;  // Of the masters over the steps, or null.
  int64_t length, parameter, start, first_chunk, sums_at;
  int64_t origin, run, pitch;
  int64_t axis, width, first_line, lines, lines_at;
  int64_t scales_width, scales_at;
  Stored coded;  // The codes and scales of a weight with groups, or null.
};
static_assert(sizeof(Row) == 29 * sizeof(int64_t), "a row is 29 int64 columns");

struct Variant {
  Dtype weight, grad;
  Master master;
  Moment first, second;
  Formula formula;
  int stochastic, tempers_noise;
  int has_gaps;
  Code code;  // From here on, of a quantized weight.
  int rotation, scales_rows, group_size;
  Axis axis;  // Not the batch's, but that of the row which is being worked on.
};

// A row of the table that `prepare` writes: `Coefficients` in kernels/formulas.py.
struct Prepared {
  double grad_factor, l2, beta1, gain, beta2, one_minus_beta2, shrink, step_size, eps, eps_inside;
  double decay, rate, norm_cap, min_ratio, max_ratio;
};

struct StepInputs {
  const Prepared* coefficients;
  const int64_t* steps;
  const double* inverses;
  const double *weight_squares, *direction_squares;  // From a trial, or null.
  const double* average_gains;
  uint32_t noise_key;
};

// What a thread takes at a time: elements `begin:end` of one row, or so many of its lines.
struct Chunk {
  const Row& row;
  const Variant& variant;
  int64_t number, begin, end;  // All counted within the row.

  INLINE int64_t end_of_whole_tiles() const { return end / kTile * kTile; }
};

// Vectors with a value for each chunk or line, fp32 for quantized weights. Null if not asked for.
struct Sums {
  double *first, *second;
};

INLINE int width_of(Dtype dtype) {
  return dtype == Dtype::kFp64 ? 8 : dtype == Dtype::kFp32 ? 4 : 2;
}

INLINE int width_of(Master master) {
  return master == Master::kFp32 ? 4 : master == Master::kRemainder8 ? 1 : 2;
}

INLINE int width_of(Moment moment, Dtype weight) {
  if (moment == Moment::kWide) return weight == Dtype::kFp64 ? 8 : 4;
  return moment >= Moment::kFp8First ? 1 : 2;
}
