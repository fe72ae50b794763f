// Walks a fragment a tile at a time, and sums squares.
#pragma once

#include <algorithm>

#include "floats.h"

// A fixed number of partial sums, so that the total is the same on every instruction set.
class SquareSum {
 public:
  template <typename T>
  INLINE void add(const T* x) {
    for (int i = 0; i < kTile; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes_[lane] += double(x[i + lane]) * double(x[i + lane]);
      }
    }
  }

  INLINE double total() const {
    double sum = 0;
    for (double lane : lanes_) sum += lane;
    return sum;
  }

 private:
  static constexpr int kLanes = 32;
  alignas(64) double lanes_[kLanes] = {};
};

// Hands out the operands of whole tiles. A short last tile is copied into zeroed scratch and
// back, so that no codec needs a loop for tails.
class Tiles {
 public:
  INLINE Tiles(const Row& row, const Variant& variant)
      : row_(row),
        widths_{width_of(variant.grad),
                width_of(variant.weight),
                width_of(variant.master),
                width_of(variant.first, variant.weight),
                width_of(variant.second, variant.weight),
                width_of(variant.second, variant.weight)} {}

  INLINE int length(int64_t at) const { return int(std::min<int64_t>(kTile, row_.length - at)); }

  INLINE char* open_grad(int64_t at) { return open(0, row_.operands.grad, at); }

  INLINE Operands open(int64_t at) {
    const Operands& whole = row_.operands;
    return {open_grad(at),
            open(1, whole.weight, at),
            open(2, whole.master, at),
            open(3, whole.first, at),
            open(4, whole.second, at),
            open(5, whole.second_max, at)};
  }

  INLINE void close(int64_t at) {
    if (length(at) == kTile) return;
    const Operands& whole = row_.operands;
    char* const written[kStreams] = {nullptr,           whole.weight,       whole.master.codes,
                                     whole.first.codes, whole.second.codes, whole.second_max.codes};
    for (int stream = 0; stream < kStreams; ++stream) {
      if (!written[stream]) continue;
      const int width = widths_[stream];
      std::memcpy(written[stream] + at * width, scratch_[stream], length(at) * width);
    }
  }

 private:
  static constexpr int kStreams = 6;

  INLINE char* open(int stream, char* whole, int64_t at) {
    if (!whole) return nullptr;
    const int width = widths_[stream];
    if (length(at) == kTile) return whole + at * width;
    std::memset(scratch_[stream], 0, kTile * width);
    std::memcpy(scratch_[stream], whole + at * width, length(at) * width);
    return scratch_[stream];
  }

  INLINE Stored open(int stream, Stored whole, int64_t at) {
    return {open(stream, whole.codes, at), whole.scales ? whole.scales + at / kTile : nullptr};
  }

  const Row row_;
  const int widths_[kStreams];
  alignas(64) char scratch_[kStreams][kTile * sizeof(double)];
};

// Elements `begin:end` of one row: what a thread takes at a time.
struct Chunk {
  const Row& row;
  const Variant& variant;
  int64_t begin, end;
};

struct SumOfSquares {
  template <Isa kIsa>
  static INLINE double run(const Chunk& chunk, const StepInputs&) {
    return chunk.variant.grad == Dtype::kFp64 ? run_as<kIsa, double>(chunk)
                                              : run_as<kIsa, float>(chunk);
  }

  template <Isa kIsa, typename T>
  static INLINE double run_as(const Chunk& chunk) {
    Tiles tiles(chunk.row, chunk.variant);
    SquareSum squares;
    alignas(64) T buffer[kTile];
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      squares.add(widen<kIsa>(chunk.variant.grad, tiles.open_grad(at), buffer));
    }
    return squares.total();
  }
};
