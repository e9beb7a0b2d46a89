// PTX's types, and how a register's bits hold a number of each.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s64 = int64_t;

enum class Kind { none, predicate, untyped, signed_, unsigned_, ieee, bfloat, tf32 };

struct Type {
  Kind kind = Kind::none;
  int bits = 0;
  int count = 1;  // 2 for a pair in one register, such as f16x2

  bool is_signed() const { return kind == Kind::signed_; }
  bool is_float() const { return kind == Kind::ieee || kind == Kind::bfloat || kind == Kind::tf32; }
  double smallest_normal() const {
    return bits == 64 ? 0x1p-1022 : bits == 16 && kind == Kind::ieee ? 0x1p-14 : 0x1p-126;
  }
};

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float as_float(u64 bits) { return bit_cast<float>(u32(bits)); }
inline u64 bits_of(float x) { return bit_cast<u32>(x); }

// A register's bits above the width of its type are arbitrary, so each use drops them.
inline u64 low_bits(u64 x, int bits) { return x << (64 - bits) >> (64 - bits); }

inline s64 integer(u64 x, Type type) {
  int unused = 64 - type.bits;
  return type.is_signed() ? s64(x << unused) >> unused : s64(x << unused >> unused);
}

// An integer's place in the order of its type, such that signed comparison finds that order.
inline s64 ordinal(u64 x, Type type) {
  return (x << (64 - type.bits)) ^ (type.is_signed() ? 0 : 1ull << 63);
}

inline double decode(u64 x, Type type) {
  if (type.bits == 64) return bit_cast<double>(x);
  if (type.bits == 32) return as_float(type.kind == Kind::tf32 ? x & ~0x1fffull : x);
  if (type.kind == Kind::bfloat) return as_float(x << 16);
  u64 sign = (x & 0x8000) << 16, magnitude = (x & 0x7fff) << 13;
  if ((x & 0x7c00) == 0x7c00) return as_float(sign | 0x7f800000 | magnitude);
  return double(as_float(sign | magnitude)) * 0x1p112;
}

// Rounds once, in the current mode.
inline u64 encode(double x, Type type) {
  if (type.bits == 64) return bit_cast<u64>(x);
  if (std::isnan(x)) return type.bits == 32 ? 0x7fffffff : 0x7fff;
  if (type.bits == 32) return bits_of(x);
  bool is_bfloat = type.kind == Kind::bfloat;
  if (std::isfinite(x)) {
    int exponent = std::ilogb(std::max(std::fabs(x), type.smallest_normal()));
    double step = std::ldexp(1.0, exponent - (is_bfloat ? 7 : 10));
    x = std::nearbyint(x / step) * step;
  }
  if (is_bfloat) return bits_of(x) >> 16;
  u64 sign = std::signbit(x) ? 0x8000 : 0;
  return sign | (std::fabs(x) > 65504 ? 0x7c00 : bits_of(std::fabs(x) * 0x1p-112) >> 13);
}
