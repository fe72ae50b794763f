// Tile codecs for the moments: formats/moments.py.
#pragma once

#include "floats.h"

constexpr int32_t kInt8SecondBias = 1777;

template <Isa kIsa>
INLINE void decode_fp16(Stored stored, float* out) {
  const float scale = *stored.scales;
  widen_fp16<kIsa>(reinterpret_cast<const uint16_t*>(stored.codes), out);
  FOR_TILE(i) out[i] *= scale;
}

template <typename Format, typename Code>
INLINE void encode_minifloats(const float* x, float inverse, float limit, int32_t lowest_code,
                              bool stochastic, const uint32_t* noise, Code* out) {
  constexpr int kSignBit = 8 * sizeof(Code) - 1;
  if (stochastic) {
    FOR_TILE(i) {
      const int32_t code =
          Format::template encode<true>(scaled_magnitude(x[i], inverse, limit), noise[i]);
      out[i] = larger(code, lowest_code) | (bits_of(x[i]) >> 31 << kSignBit);
    }
  } else {
    FOR_TILE(i) {
      const int32_t code =
          Format::template encode<false>(scaled_magnitude(x[i], inverse, limit), 0);
      out[i] = larger(code, lowest_code) | (bits_of(x[i]) >> 31 << kSignBit);
    }
  }
}

INLINE void encode_fp16(const float* x, int32_t lowest_code, bool stochastic,
                        const uint32_t* noise, Stored stored) {
  const float maximum = block_maximum(x);
  const float scale = float_of(bits_of(maximum) & 0x7F800000) * 0x1p-14f;
  const float inverse = set_scale(scale, maximum, stored.scales);
  encode_minifloats<Fp16>(x, inverse, 32768.0f, lowest_code, stochastic, noise,
                          reinterpret_cast<uint16_t*>(stored.codes));
}

INLINE void encode_fp8(const float* x, float maximum, int32_t lowest_code, bool stochastic,
                       const uint32_t* noise, Stored stored) {
  const float inverse = set_scale(maximum * float(1.0 / 448), maximum, stored.scales);
  encode_minifloats<Fp8>(x, inverse, 448.0f, lowest_code, stochastic, noise,
                         reinterpret_cast<uint8_t*>(stored.codes));
}

INLINE float int8_first_unit(float scale) { return scale * float(1.0 / (127 * 127)); }

INLINE float int8_first_value(int8_t code, float unit) {
  const float level = code;
  return level * std::fabs(level) * unit;
}

INLINE float int8_second_value(uint8_t code, float scale) {
  return float_of((code + kInt8SecondBias) << 19) * scale;
}

INLINE int8_t int8_first_code(float x, float inverse, uint32_t noise) {
  // `round_to_integer`, with its exact scaling folded into ours.
  const float level = std::sqrt(scaled_magnitude(x, inverse, 1.0f)) * (127.0f * 65536.0f);
  const int32_t code = (int32_t(level) + int32_t(noise)) >> 16;
  return x < 0 ? -code : code;
}

INLINE uint8_t int8_second_code(float x, float inverse, uint32_t noise) {
  const int32_t bits = bits_of(scaled_within(x, inverse, 1.0f)) + (noise << 3);
  return larger(bits + (4 - (kInt8SecondBias << 19)), 0) >> 19;
}

template <auto code_of>
INLINE void encode_int8(const float* x, const uint32_t* noise, Stored stored) {
  const float maximum = block_maximum(x);
  const float inverse = set_scale(maximum, maximum, stored.scales);
  FOR_TILE(i) stored.codes[i] = code_of(x[i], inverse, noise[i]);
}

// Where the denominator is smaller than this, an 8-bit first moment must not be rounded up.
INLINE float coarseness(Moment kind, const float* first) {
  const float share = kind == Moment::kFp8First ? 4.0 / (448 * 512) : 4.0 / (127 * 127);
  return block_maximum(first) * share;
}

// Wide moments are updated where they lie; the others in `buffer`.
template <Isa kIsa>
INLINE float* decode_moment(Moment kind, Stored stored, float* buffer) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(stored.codes);
  const float scale = stored.scales ? *stored.scales : 1.0f;
  switch (kind) {
    case Moment::kWide:
      return reinterpret_cast<float*>(stored.codes);
    case Moment::kBf16First:
    case Moment::kBf16Second:
      return widen<kIsa>(Dtype::kBf16, stored.codes, buffer);
    case Moment::kFp16First:
    case Moment::kFp16Second:
      decode_fp16<kIsa>(stored, buffer);
      break;
    case Moment::kFp8First:
      FOR_TILE(i) {
        const uint32_t code = bytes[i];
        buffer[i] = float_of(bits_of(Fp8::decode(code & 0x7F)) | (code >> 7 << 31)) * scale;
      }
      break;
    case Moment::kFp8Second:
      FOR_TILE(i) {
        const float root = Fp8::decode(bytes[i] & 0x7F) * scale;
        buffer[i] = root * root;
      }
      break;
    case Moment::kInt8First:
      FOR_TILE(i) buffer[i] = int8_first_value(bytes[i], int8_first_unit(scale));
      break;
    case Moment::kInt8Second:
      FOR_TILE(i) buffer[i] = int8_second_value(bytes[i], scale);
      break;
  }
  return buffer;
}

// May overwrite `x`.
INLINE void encode_moment(Moment kind, float* x, bool stochastic, const uint32_t* noise,
                          Stored stored) {
  switch (kind) {
    case Moment::kWide:
      break;
    case Moment::kBf16First:
    case Moment::kBf16Second:
      round_to_bf16(x, stochastic && kind == Moment::kBf16Second, noise,
                    reinterpret_cast<uint16_t*>(stored.codes));
      break;
    case Moment::kFp16First:
      encode_fp16(x, 0, false, noise, stored);
      break;
    case Moment::kFp16Second:
      encode_fp16(x, 1, stochastic, noise, stored);
      break;
    case Moment::kFp8First:
      encode_fp8(x, block_maximum(x), 0, stochastic, noise, stored);
      break;
    case Moment::kFp8Second:
      FOR_TILE(i) x[i] = std::sqrt(x[i]);
      encode_fp8(x, block_maximum(x, 0x1p63f), 8, stochastic, noise, stored);
      break;
    case Moment::kInt8First:
      encode_int8<int8_first_code>(x, noise, stored);
      break;
    case Moment::kInt8Second:
      encode_int8<int8_second_code>(x, noise, stored);
      break;
  }
}
