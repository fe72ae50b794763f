// Sums of squared gradients, for each chunk or for each line.
#pragma once

#include "tiles.h"

template <Isa kIsa, typename Grad>
INLINE double sum_of_squares(const Grad* grad, int64_t begin, int64_t end) {
  SquareSum<kIsa> squares;
  int64_t at = begin;
  for (; at + kStrip <= end; at += kStrip) {
    prefetch_ahead(grad + at, kStrip * sizeof(Grad), /*helps=*/true);
    squares.add_strip(grad + at);
  }
  if (at < end) squares.add_strip(grad + at, int(end - at));
  return squares.total();
}

// Calls `Kernel::on` with the gradient as an array of its own type.
template <typename Kernel>
struct OnGradient {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs&, Sums sums) {
    const char* grad = chunk.row.operands.grad;
    double* out = sums.first;
    switch (chunk.variant.grad) {
      case Dtype::kFp32:
        return Kernel::template on<kIsa>(reinterpret_cast<const float*>(grad), chunk, out);
      case Dtype::kBf16:
        return Kernel::template on<kIsa>(reinterpret_cast<const uint16_t*>(grad), chunk, out);
      case Dtype::kFp16:
        return Kernel::template on<kIsa>(reinterpret_cast<const Half*>(grad), chunk, out);
      case Dtype::kFp64:
        return Kernel::template on<kIsa>(reinterpret_cast<const double*>(grad), chunk, out);
    }
  }
};

struct ChunkSquares {
  template <Isa kIsa, typename Grad>
  static INLINE void on(const Grad* grad, const Chunk& chunk, double* squares) {
    squares[chunk.row.sums_at + chunk.number] = sum_of_squares<kIsa>(grad, chunk.begin, chunk.end);
  }
};

// The fragment may begin and end in the middle of a row.
struct LineSquares {
  template <Isa kIsa, typename Grad>
  static INLINE void on(const Grad* grad, const Chunk& chunk, double* squares) {
    const Row& row = chunk.row;
    double* out = squares + row.sums_at;
    if (chunk.variant.axis == Axis::kRows) {
      for (int64_t line = chunk.begin; line < chunk.end; ++line) {
        const int64_t at = (row.first_line + line) * row.width - row.start;
        const int64_t end = std::min(at + row.width, row.length);
        out[line] = sum_of_squares<kIsa>(grad, std::max<int64_t>(at, 0), end);
      }
      return;
    }
    std::fill(out + chunk.begin, out + chunk.end, 0.0);
    const int64_t ahead = (kPrefetchDistance / sizeof(Grad) / row.width + 1) * row.width;
    for (int64_t at = -(row.start % row.width); at < row.length; at += row.width) {
      const auto add = [&](int64_t line) INLINED {
        const double value = as_float(grad[at + line]);
        out[line] += value * value;
      };
      const int64_t end = std::min(chunk.end, row.length - at);
      int64_t line = std::max(chunk.begin, -at);
      for (; line + kStrip <= end; line += kStrip) {
        prefetch(grad + at + line + ahead, kStrip * sizeof(Grad));
        FOR_STRIP(i) add(line + i);
      }
      for (; line < end; ++line) add(line);
    }
  }
};

struct Measure {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    const bool has_lines = chunk.variant.axis != Axis::kNone;
    if (has_lines) return OnGradient<LineSquares>::run<kIsa>(chunk, inputs, sums);
    OnGradient<ChunkSquares>::run<kIsa>(chunk, inputs, sums);
  }
};
