// Loads and stores of as many elements as fill one register with 16-bit values, and so a pair of
// registers with floats. Like narrow_adam.h, it is included once for each instruction set.

constexpr int kPair = 2 * LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));

// Of every eight elements, the first half has four and the second the next four, because in this
// order one instruction widens or narrows 16-bit values.
template <typename Vector>
struct Pair {
  Vector half[2];
};

// Which element a lane of a half holds.
constexpr int place(int half, int lane) { return lane / 4 * 8 + 4 * half + lane % 4; }

template <typename Vector, typename T>
TARGET INLINE Vector read(const T* from) {
  Vector x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

template <typename T, typename Vector>
TARGET INLINE void write(T* to, Vector x) {
  std::memcpy(to, &x, sizeof(x));
}

// Lane `i` of the result is lane `kSource(kHalf, i)` of `a` and `b` laid end to end.
template <int (*kSource)(int, int), int kHalf, typename Vector, int... kLane>
TARGET INLINE Vector shuffled(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kHalf, kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource(kHalf, kLane)...});
#endif
}

template <int (*kSource)(int, int), typename Vector>
TARGET INLINE Pair<Vector> shuffled(Vector a, Vector b) {
  constexpr auto kLanes = std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>();
  return {shuffled<kSource, 0>(a, b, kLanes), shuffled<kSource, 1>(a, b, kLanes)};
}

// Sources for `shuffled`. All but the first stay within each 16 bytes, as x86's quick shuffles do.
constexpr int in_order(int half, int lane) {
  const int element = half * LANES + lane;
  return element / 4 % 2 * LANES + element / 8 * 4 + element % 4;
}
constexpr int interleaved(int half, int lane) { return lane % 2 * kPair + place(half, lane / 2); }
constexpr int lows_first(int half, int lane) {
  return half * kPair + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
}
constexpr int lows_or_highs(int half, int lane) {
  return lane % 2 * LANES / 2 + lane / 2 * 2 + half;
}

template <typename Vector>
TARGET INLINE Pair<Vector> join(Shorts high, Shorts low) {
  const Pair<Shorts> x = shuffled<interleaved>(low, high);
  return {Vector(x.half[0]), Vector(x.half[1])};
}

TARGET INLINE void split(const Pair<Bits>& x, Shorts& high, Shorts& low) {
  const Pair<Shorts> sorted = shuffled<lows_first>(Shorts(x.half[0]), Shorts(x.half[1]));
  const Pair<Longs> parts = shuffled<lows_or_highs>(Longs(sorted.half[0]), Longs(sorted.half[1]));
  low = Shorts(parts.half[0]), high = Shorts(parts.half[1]);
}

// What compilers do not find by themselves. `pack` and `store_bytes` take only values that fit.
#ifdef X86
using Register = decltype(X86(cvttps_epi32)(Floats()));
using HalfRegister = long long __attribute__((vector_size(2 * LANES)));

TARGET INLINE Floats root(Floats x) { return X86(sqrt_ps)(x); }
// With NaN, these instructions return their second operand.
TARGET INLINE Floats within(Floats x, Floats bound) {
  return X86(max_ps)(-bound, X86(min_ps)(bound, x));
}
TARGET INLINE Shorts pack(const Pair<Ints>& x) {
  return Shorts(X86(packs_epi32)(Register(x.half[0]), Register(x.half[1])));
}
template <typename Byte>
TARGET INLINE Shorts load_bytes(const Byte* from) {
  const auto x = read<HalfRegister>(from);
  return Shorts(std::is_signed_v<Byte> ? X86(cvtepi8_epi16)(x) : X86(cvtepu8_epi16)(x));
}
#else
template <typename Byte>
struct Bytes {
  typedef Byte Vector __attribute__((vector_size(kPair)));
};

INLINE Floats root(Floats x) {
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}
INLINE Floats within(Floats x, Floats bound) { return clamp(x, -bound, bound); }
INLINE Shorts pack(const Pair<Ints>& x) {
  Shorts high, low;
  split({Bits(x.half[0]), Bits(x.half[1])}, high, low);
  return low;
}
template <typename Byte>
INLINE Shorts load_bytes(const Byte* from) {
  return __builtin_convertvector(read<typename Bytes<Byte>::Vector>(from), Shorts);
}
#endif

#if LANES == 16
TARGET INLINE bool may_have_nan(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q);
}
template <typename Byte>
TARGET INLINE void store_bytes(Byte* to, Shorts x) {
  write(to, _mm512_cvtepi16_epi8(Register(x)));
}
#elif LANES == 8
TARGET INLINE bool may_have_nan(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}
template <typename Byte>
TARGET INLINE void store_bytes(Byte* to, Shorts x) {
  const __m128i a = _mm256_castsi256_si128(Register(x));
  const __m128i b = _mm256_extracti128_si256(Register(x), 1);
  write(to, std::is_signed_v<Byte> ? _mm_packs_epi16(a, b) : _mm_packus_epi16(a, b));
}
#else
INLINE bool may_have_nan(Floats, Floats) { return true; }  // Asking would save no time.
template <typename Byte>
INLINE void store_bytes(Byte* to, Shorts x) {
  write(to, __builtin_convertvector(x, typename Bytes<Byte>::Vector));
}
#endif

TARGET INLINE Pair<Floats> load_floats(const uint16_t* bf16) {
  return join<Floats>(read<Shorts>(bf16), Shorts{});
}

TARGET INLINE Pair<Floats> load_floats(const float* x) {
  return shuffled<place>(read<Floats>(x), read<Floats>(x + LANES));
}

TARGET INLINE void store_floats(float* to, const Pair<Floats>& x) {
  const Pair<Floats> ordered = shuffled<in_order>(x.half[0], x.half[1]);
  FOR_HALF(h) write(to + h * LANES, ordered.half[h]);
}

TARGET INLINE Pair<Bits> safe_bits(Pair<Floats> x) {
  if (__builtin_expect(may_have_nan(x.half[0], x.half[1]), 0)) {
    FOR_HALF(h) x.half[h] = x.half[h] != x.half[h] ? Floats(Bits{} + 0x7FC00000) : x.half[h];
  }
  return {Bits(x.half[0]), Bits(x.half[1])};
}

TARGET INLINE void store_high_halves(uint16_t* to, const Pair<Bits>& x) {
  write(to, pack({Ints(x.half[0]) >> 16, Ints(x.half[1]) >> 16}));
}
