// Compiles the loops of narrow_adam.h for each instruction set. A template cannot do it, since a
// function that takes whole registers must name its instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "noise.h"
#include "rules.h"
#include "tiles.h"

// The loops take 32-bit lanes apart as 16-bit ones.
constexpr bool kIsLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

#define FOR_HALF(h) UNROLLED for (int h = 0; h < 2; ++h)
#define FOR_PAIRS(s) _Pragma("GCC unroll 1") for (int s = 0; s < kTile / kPair; ++s)

// The type of a call's `SquareSum` picks the namespace.
namespace baseline {
using Squares = SquareSum<Isa::kBaseline>;
#define LANES 4
#define TARGET
#include "narrow_adam.h"
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
using Squares = SquareSum<Isa::kAvx2>;
#define LANES 8
#define TARGET AVX2
#define X86(name) _mm256_##name
#include "narrow_adam.h"
}  // namespace avx2

namespace avx512 {
using Squares = SquareSum<Isa::kAvx512>;
#define LANES 16
#define TARGET AVX512
#define X86(name) _mm512_##name
#include "narrow_adam.h"
}  // namespace avx512

using avx2::stream_int8, avx2::stream_unscaled, avx512::stream_int8, avx512::stream_unscaled;
#endif
using baseline::stream_int8, baseline::stream_unscaled;
