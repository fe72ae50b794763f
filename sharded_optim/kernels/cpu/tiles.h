// Walks a fragment a tile at a time, and sums squares.
#pragma once

#include <algorithm>

#include "floats.h"

#define FOR_STRIP(i) _Pragma("omp simd") for (int i = 0; i < SquareSum::kLanes; ++i)

// The processor's own prefetcher stops at the end of every page.
INLINE void prefetch_ahead(const void* data, int bytes) {
  constexpr int kDistance = 2048;
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + kDistance + line);
  }
}

// A fixed number of partial sums, so that the total is the same on every instruction set.
class SquareSum {
 public:
  static constexpr int kLanes = 32;

  INLINE void add(int lane, double x) { lanes_[lane] += x * x; }

  template <typename T>
  INLINE void add_tile(const T* x) {
    for (int i = 0; i < kTile; i += kLanes) {
      FOR_STRIP(lane) add(lane, x[i + lane]);
    }
  }

  INLINE double total() const {
    double sum = 0;
    for (double lane : lanes_) sum += lane;
    return sum;
  }

 private:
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
    if (length(at) == kTile) {
      prefetch_ahead(whole + at * width, kTile * width);
      return whole + at * width;
    }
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

  INLINE int64_t end_of_whole_tiles() const { return end / kTile * kTile; }
};

INLINE float as_float(float x) { return x; }
INLINE float as_float(uint16_t bf16) { return widen_bf16(bf16); }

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
    int64_t at = chunk.begin;
    if (chunk.variant.grad == Dtype::kFp32) at = stream<float>(chunk, squares);
    if (chunk.variant.grad == Dtype::kBf16) at = stream<uint16_t>(chunk, squares);
    for (; at < chunk.end; at += kTile) {
      squares.add_tile(widen<kIsa>(chunk.variant.grad, tiles.open_grad(at), buffer));
    }
    return squares.total();
  }

  template <typename Grad>
  static INLINE int64_t stream(const Chunk& chunk, SquareSum& squares) {
    const auto* grad = reinterpret_cast<const Grad*>(chunk.row.operands.grad);
    const int64_t end = chunk.end_of_whole_tiles();
    for (int64_t at = chunk.begin; at < end; at += SquareSum::kLanes) {
      prefetch_ahead(grad + at, SquareSum::kLanes * sizeof(Grad));
      FOR_STRIP(i) squares.add(i, as_float(grad[at + i]));
    }
    return end;
  }
};
