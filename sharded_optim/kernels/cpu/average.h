// The moving average of the masters.
#pragma once

#include "tiles.h"

// It reads the masters as they were stored, so it needs no loop of its own for each rule and format.
template <Isa kIsa, typename T>
INLINE void move_average(const Chunk& chunk, T gain) {
  Row row = chunk.row;
  row.operands = {nullptr, row.operands.weight, row.operands.master};
  Tiles tiles(row, chunk.variant);
  alignas(64) T buffer[kTile];
  for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
    const Operands tile = tiles.open(at);
    const T* p = reinterpret_cast<const T*>(tile.weight);
    if constexpr (sizeof(T) == sizeof(float)) p = decode_master<kIsa>(chunk.variant, tile, buffer);
    T* average = reinterpret_cast<T*>(row.average.codes) + at;
    prefetch_ahead(average, kTile * sizeof(T));
    const int length = tiles.length(at);
#pragma omp simd
    for (int i = 0; i < length; ++i) average[i] += gain * (p[i] - average[i]);
  }
}
