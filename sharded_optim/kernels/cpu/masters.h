// Tile codecs for a weight and its master: formats/masters.py.
#pragma once

#include "moments.h"

template <Isa kIsa>
INLINE void cast_weight(Dtype dtype, const float* x, uint16_t* weight) {
  if (dtype == Dtype::kBf16) {
    FOR_TILE(i) weight[i] = nearest_bf16(x[i]);
  } else {
    nearest_fp16<kIsa>(x, weight);
  }
}

// Replaces the master by the weight wherever the weight was written from outside.
template <Isa kIsa>
INLINE void adopt(Dtype dtype, const uint16_t* weight, float* master) {
  if (dtype == Dtype::kBf16) {
    FOR_TILE(i) {
      const float widened = widen_bf16(weight[i]);
      const bool agrees = widen_bf16(nearest_bf16(master[i])) == widened;
      master[i] = agrees ? master[i] : widened;
    }
    return;
  }
  alignas(64) uint16_t codes[kTile];
  alignas(64) float rounded[kTile], widened[kTile];
  nearest_fp16<kIsa>(master, codes);
  widen_fp16<kIsa>(codes, rounded);
  widen_fp16<kIsa>(weight, widened);
  FOR_TILE(i) master[i] = rounded[i] == widened[i] ? master[i] : widened[i];
}

INLINE float join_remainder(uint16_t weight, int32_t low) {
  const uint32_t high = uint32_t(weight) << 16;
  return float_of(high + ((high << 1) == 0 ? larger(low, 0) : low));
}

INLINE void split_remainder(float master, uint16_t& weight, int16_t& low) {
  const uint32_t bits = safe_bits(master);
  weight = (bits + 0x8000) >> 16;
  low = bits;
}

INLINE void split_remainder8(float master, uint32_t noise, uint16_t& weight, int8_t& low) {
  const uint32_t bits = safe_bits(master) + (noise >> 8);
  weight = (bits + 0x8000) >> 16;
  low = bits >> 8;
}

template <Isa kIsa>
INLINE float* decode_master(const Variant& variant, const Operands& tile, float* buffer) {
  const auto* weight = reinterpret_cast<const uint16_t*>(tile.weight);
  switch (variant.master) {
    case Master::kNone:
      return widen<kIsa>(variant.weight, tile.weight, buffer);
    case Master::kFp32:
      buffer = reinterpret_cast<float*>(tile.master.codes);
      adopt<kIsa>(variant.weight, weight, buffer);
      break;
    case Master::kFp16:
      decode_fp16<kIsa>(tile.master, buffer);
      adopt<kIsa>(variant.weight, weight, buffer);
      break;
    case Master::kRemainder: {
      const auto* low = reinterpret_cast<const int16_t*>(tile.master.codes);
      FOR_TILE(i) buffer[i] = join_remainder(weight[i], low[i]);
      break;
    }
    case Master::kRemainder8: {
      const auto* low = reinterpret_cast<const int8_t*>(tile.master.codes);
      FOR_TILE(i) buffer[i] = join_remainder(weight[i], low[i] * 256);
      break;
    }
  }
  return buffer;
}

// May overwrite `p`.
template <Isa kIsa>
INLINE void encode_master(const Variant& variant, float* p, const uint32_t* noise,
                          const Operands& tile) {
  auto* weight = reinterpret_cast<uint16_t*>(tile.weight);
  switch (variant.master) {
    case Master::kNone:
      if (variant.weight == Dtype::kBf16) {
        round_to_bf16(p, variant.stochastic, noise, weight);
      } else if (variant.weight == Dtype::kFp16 && variant.stochastic) {
        FOR_TILE(i) weight[i] = fp16_code<true>(p[i], noise[i]);
      } else if (variant.weight == Dtype::kFp16) {
        nearest_fp16<kIsa>(p, weight);
      }
      break;
    case Master::kFp16:
      encode_fp16(p, 0, variant.stochastic, noise, tile.master);
      decode_fp16<kIsa>(tile.master, p);
      [[fallthrough]];
    case Master::kFp32:
      cast_weight<kIsa>(variant.weight, p, weight);
      break;
    case Master::kRemainder: {
      auto* low = reinterpret_cast<int16_t*>(tile.master.codes);
      FOR_TILE(i) split_remainder(p[i], weight[i], low[i]);
      break;
    }
    case Master::kRemainder8: {
      auto* low = reinterpret_cast<int8_t*>(tile.master.codes);
      FOR_TILE(i) split_remainder8(p[i], noise[i], weight[i], low[i]);
      break;
    }
  }
}
