// `PlainAdam` on narrow formats, written out in whole registers. Arithmetic bounds it, and a
// compiler spends a quarter of its instructions on moving values between lanes of 8, 16 and 32
// bits. narrow_isas.h includes this once for each instruction set.

#include "pairs.h"

// A short pair is a small part of a cache line, so prefetches go out a strip at a time.
constexpr bool starts_strip(int pair) { return pair * kPair % kStrip == 0; }

// This is `join_remainder`, in which a negative remainder borrows from the weight.
template <typename Streams>
TARGET INLINE Pair<Floats> load_masters(const Streams& streams, int64_t at) {
  if constexpr (sizeof(*streams.weights) == sizeof(float)) {
    return load_floats(streams.weights + at);
  } else {
    const Shorts weight = read<Shorts>(streams.weights + at);
    Shorts low;
    if constexpr (sizeof(*streams.lows) == 1) {
      low = load_bytes(streams.lows + at) * 256;
    } else {
      low = read<Shorts>(streams.lows + at);
    }
    low &= ~((((weight & 0x7FFF) - 1) & low) >> 15);  // Nothing is borrowed from a zero.
    return join<Floats>(weight + (low >> 15), low);
  }
}

// This is `split_remainder` or `split_remainder8`.
template <typename Streams>
TARGET INLINE void store_masters(const Streams& streams, int64_t at, const Pair<Floats>& p,
                                 const Pair<Bits>& draws) {
  if constexpr (sizeof(*streams.weights) == sizeof(float)) {
    store_floats(streams.weights + at, p);
  } else {
    Pair<Bits> bits = safe_bits(p);
    if (Streams::kNeedsNoise) FOR_HALF(h) bits.half[h] += draws.half[h] * kGolden >> 24;
    Shorts high, low;
    split(bits, high, low);
    write(streams.weights + at, high - (low >> 15));
    if constexpr (sizeof(*streams.lows) == 1) {
      store_bytes(streams.lows + at, low >> 8);
    } else {
      write(streams.lows + at, low);
    }
  }
}

// The noise of consecutive pairs: `Stretch` and `mix`.
class Draws {
 public:
  TARGET INLINE explicit Draws(const Stretch& noise) : key_(noise.key) {
    for (int lane = 0; lane < LANES; ++lane) numbers_[lane] = noise.number + place(0, lane);
  }

  TARGET INLINE Pair<Bits> next() {
    Pair<Bits> draws;
    FOR_HALF(h) {
      Bits x = (numbers_ + 4 * h) ^ key_;
      x = (x ^ (x >> 16)) * kMixFirst;
      x = (x ^ (x >> 15)) * kMixSecond;
      draws.half[h] = x ^ (x >> 16);
    }
    numbers_ += kPair;
    return draws;
  }

 private:
  const uint32_t key_;
  Bits numbers_{};
};

// A pair on its way through the rule. Each stage holds one root or quotient, and runs over the
// whole tile before the next, so that few instructions wait for the divider at a time.
struct Stages {
  Pair<Floats> m, v, roots;
  Pair<Bits> draws;

  template <bool kSaturates>
  TARGET INLINE void update_moments(const Coefficients<float>& c, const Pair<Floats>& grads,
                                    const Pair<Floats>& old_m, const Pair<Floats>& old_v) {
    FOR_HALF(h) {
      Floats g = grads.half[h] * c.grad_factor;
      if (kSaturates) g = within(g, Floats{} + kLargestGradient);
      m.half[h] = c.beta1 * old_m.half[h] + c.gain * g;
      v.half[h] = c.beta2 * old_v.half[h] + c.one_minus_beta2 * g * g;
      roots.half[h] = root(v.half[h]);
    }
  }

  template <typename Streams>
  TARGET INLINE void descend(const Coefficients<float>& c, const Streams& streams,
                             int64_t at) const {
    Pair<Floats> p = load_masters(streams, at);
    FOR_HALF(h) {
      p.half[h] = p.half[h] * c.shrink - c.step_size * m.half[h] / (roots.half[h] + c.eps);
    }
    store_masters(streams, at, p, draws);
  }
};

// A moment in fp32 or bf16.
class Unscaled {
 public:
  INLINE Unscaled(Moment kind, Stored stored)
      : is_wide_(kind == Moment::kWide),
        wide_(reinterpret_cast<float*>(stored.codes)),
        bf16_(reinterpret_cast<uint16_t*>(stored.codes)) {}

  TARGET INLINE Pair<Floats> load(int64_t at) const {
    return is_wide_ ? load_floats(wide_ + at) : load_floats(bf16_ + at);
  }

  // This is `round_to_bf16`. With no draws it rounds to nearest.
  TARGET INLINE void store(int64_t at, const Pair<Floats>& x, const Pair<Bits>* draws) const {
    if (is_wide_) return store_floats(wide_ + at, x);
    Pair<Bits> bits = safe_bits(x);
    FOR_HALF(h) bits.half[h] += draws ? draws->half[h] >> 16 : 0x7FFF + (bits.half[h] >> 16 & 1);
    store_high_halves(bf16_ + at, bits);
  }

  INLINE void prefetch(int64_t at) const {
    is_wide_ ? prefetch_ahead(wide_ + at, 4 * kStrip) : prefetch_ahead(bf16_ + at, 2 * kStrip);
  }

 private:
  const bool is_wide_;
  float* const wide_;
  uint16_t* const bf16_;
};

template <typename Streams>
TARGET void stream_unscaled(const Chunk& chunk, const Streams streams, const Coefficients<float> c,
                            const Stretch noise, Squares& squares, bool measures) {
  const Unscaled first(chunk.variant.first, chunk.row.operands.first);
  const Unscaled second(chunk.variant.second, chunk.row.operands.second);
  const bool prefetches = kPrefetches;
  Draws draws(noise);
  Stages tile[kTile / kPair];
  for (int64_t at = chunk.begin, end = chunk.end_of_whole_tiles(); at < end; at += kTile) {
    if (measures) squares.add_tile(streams.grads + at);
    FOR_PAIRS(s) {
      const int64_t i = at + s * kPair;
      Stages& x = tile[s];
      x.update_moments<false>(c, load_floats(streams.grads + i), first.load(i), second.load(i));
      first.store(i, x.m, nullptr);
    }
    FOR_PAIRS(s) {
      const int64_t i = at + s * kPair;
      Stages& x = tile[s];
      if (prefetches && starts_strip(s)) {
        streams.prefetch(i, kStrip), first.prefetch(i), second.prefetch(i);
      }
      x.draws = draws.next();
      second.store(i, x.v, &x.draws);
      x.descend(c, streams, i);
    }
  }
}

// The largest magnitude in a block, compared as `block_maximum` does.
struct Maximum {
  Ints bits;

  TARGET INLINE void raise(Floats x) {
    const Ints own = Ints(x) & 0x7FFFFFFF, before = bits;
    bits = own > before ? own : before;
  }

  TARGET INLINE float set_scale(float* stored) const {
    int32_t lanes[LANES], largest = 0;
    write(lanes, bits);
#pragma omp simd reduction(max : largest)
    for (int lane = 0; lane < LANES; ++lane) largest = larger(largest, lanes[lane]);
    return ::set_scale(limited(largest), limited(largest), stored);
  }
};

TARGET INLINE Floats scaled_within_one(Floats x, float inverse) {
  const Bits scaled = Bits(x * inverse), one = Bits{} + bits_of(1.0f);
  return Floats(scaled < one ? scaled : one);
}

// These four are the `int8_` functions of moments.h.
TARGET INLINE Pair<Floats> first_values(Shorts codes, float unit) {
  const Shorts squares = codes * (codes < 0 ? -codes : codes);
  const Pair<Ints> x = join<Ints>(squares >> 15, squares);
  return {__builtin_convertvector(x.half[0], Floats) * unit,
          __builtin_convertvector(x.half[1], Floats) * unit};
}

TARGET INLINE Pair<Floats> second_values(Shorts codes, float scale) {
  const Pair<Floats> x = join<Floats>((codes + kInt8SecondBias) << 3, Shorts{});
  return {x.half[0] * scale, x.half[1] * scale};
}

TARGET INLINE Shorts first_codes(const Stages& x, float inverse) {
  Pair<Ints> codes;
  FOR_HALF(h) {
    const Floats scaled = scaled_within_one(Floats(Bits(x.m.half[h]) & 0x7FFFFFFF), inverse);
    const Ints level = __builtin_convertvector(root(scaled) * (127.0f * 65536.0f), Ints);
    const Ints code = (level + Ints(x.draws.half[h] & 0xFFFF)) >> 16;
    codes.half[h] = x.m.half[h] < 0 ? -code : code;
  }
  return pack(codes);
}

TARGET INLINE Shorts second_codes(const Stages& x, float inverse) {
  Pair<Ints> codes;
  FOR_HALF(h) {
    const Bits bits = Bits(scaled_within_one(x.v.half[h], inverse)) + (x.draws.half[h] >> 16 << 3);
    codes.half[h] = (Ints(bits) + (4 - (kInt8SecondBias << 19))) >> 19;
  }
  const Shorts packed = pack(codes), zero{};
  return packed > zero ? packed : zero;
}

template <typename Streams>
TARGET void stream_int8(const Chunk& chunk, const Streams streams, const Coefficients<float> c,
                        const Stretch noise, Squares& squares, bool measures) {
  const Operands whole = chunk.row.operands;  // A copy, which no store of a byte can alias.
  auto* m_codes = reinterpret_cast<int8_t*>(whole.first.codes);
  auto* v_codes = reinterpret_cast<uint8_t*>(whole.second.codes);
  const bool prefetches = kPrefetches;
  Draws draws(noise);
  Stages tile[kTile / kPair];
  for (int64_t at = chunk.begin, end = chunk.end_of_whole_tiles(); at < end; at += kTile) {
    float *m_scale = whole.first.scales + at / kTile, *v_scale = whole.second.scales + at / kTile;
    const float m_unit = int8_first_unit(*m_scale), v_unit = *v_scale;
    if (measures) squares.add_tile(streams.grads + at);
    Maximum m_maximum{}, v_maximum{};
    FOR_PAIRS(s) {
      const int64_t i = at + s * kPair;
      Stages& x = tile[s];
      x.update_moments<true>(c, load_floats(streams.grads + i),
                             first_values(load_bytes(m_codes + i), m_unit),
                             second_values(load_bytes(v_codes + i), v_unit));
      FOR_HALF(h) m_maximum.raise(x.m.half[h]), v_maximum.raise(x.v.half[h]);
    }
    const float m_inverse = m_maximum.set_scale(m_scale), v_inverse = v_maximum.set_scale(v_scale);
    FOR_PAIRS(s) {
      const int64_t i = at + s * kPair;
      if (prefetches && starts_strip(s)) streams.prefetch(i, kStrip);
      tile[s].draws = draws.next();
      tile[s].descend(c, streams, i);
    }
    FOR_PAIRS(s) {
      const int64_t i = at + s * kPair;
      if (prefetches && starts_strip(s)) {
        prefetch_ahead(m_codes + i, kStrip), prefetch_ahead(v_codes + i, kStrip);
      }
      store_bytes(m_codes + i, first_codes(tile[s], m_inverse));
      store_bytes(v_codes + i, second_codes(tile[s], v_inverse));
    }
  }
}

#undef LANES
#undef TARGET
#undef X86
