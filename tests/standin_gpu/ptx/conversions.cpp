// Moves between registers, and conversions between types.
#include "block.h"

namespace {

void unpack(Step& step) {
  Register whole = step.operand(1);
  int pieces = step.width(0), bits = step.type().bits / pieces;
  for (int i = 0; i < pieces; i++)
    step.each_lane(
        [&](int lane) { step.operand(0, i)[lane] = low_bits(whole[lane] >> i * bits, bits); });
}

void pack(Step& step) {
  int pieces = step.width(1), bits = step.type().bits / pieces;
  step.each_lane([&](int lane) {
    u64 whole = 0;
    for (int i = 0; i < pieces; i++) whole |= low_bits(step.operand(1, i)[lane], bits) << i * bits;
    step.operand(0)[lane] = whole;
  });
}

void copy_register(Step& step) {
  step.compute([](u64 a) { return a; });
}

void select_by_predicate(Step& step) {
  step.compute([](u64 a, u64 b, u64 predicate) { return predicate & 1 ? a : b; });
}

void integer_to_integer(Step& step) {
  step.compute([to = step.type(), from = step.instruction.types[1]](u64 a) {
    return integer(integer(a, from), to);
  });
}

void integer_to_float(Step& step) {
  Rounding rounding(step);
  step.compute([to = step.type(), from = step.instruction.types[1]](u64 a) {
    s64 x = integer(a, from);
    if (to.bits == 32) return bits_of(from.is_signed() ? float(x) : float(u64(x)));
    return encode(from.is_signed() ? double(x) : double(u64(x)), to);
  });
}

u64 saturated_integer(double x, Type to, Type from) {
  if (std::isnan(x)) return to.bits == 64 || from.bits == 64 ? 1ull << (to.bits - 1) : 0;
  int digits = to.bits - to.is_signed();
  u64 largest = low_bits(~0ull, digits);
  if (x >= std::ldexp(1, digits)) return largest;
  if (!to.is_signed()) return x <= 0 ? 0 : u64(x);
  return x <= -std::ldexp(1, digits) ? ~largest : s64(x);
}

void from_float(Step& step) {
  Rounding rounding(step);
  auto& it = step.instruction;
  bool to_whole = it.has("rni") || it.has("rzi") || it.has("rmi") || it.has("rpi");
  step.compute([&, to = it.types[0], from = it.types[1]](u64 a) {
    double x = decode(a, from);
    if (it.flushes && std::fabs(x) < 0x1p-126) x = std::copysign(0, x);
    if (to_whole) x = std::nearbyint(x);
    if (!to.is_float()) return saturated_integer(x, to, from);
    return encode(!it.saturates ? x : x > 0 ? std::min(x, 1.0) : 0, to);
  });
}

void to_tf32(Step& step) {
  step.compute([](u64 a) { return std::isfinite(as_float(a)) ? (a + 0x1000) & ~0x1fffull : a; });
}

void to_pair(Step& step) {
  step.compute([to = step.type()](u64 high, u64 low) {
    return encode(as_float(high), to) << 16 | encode(as_float(low), to);
  });
}

}  // namespace

Handler conversion_handler(const Instruction& instruction) {
  auto& operands = instruction.operands;
  if (instruction.opcode == "selp") return select_by_predicate;
  if (instruction.opcode == "mov")
    return operands[0].size() > 1 ? unpack : operands[1].size() > 1 ? pack : copy_register;
  if (instruction.opcode != "cvt" || instruction.types.size() != 2 || instruction.has("relu"))
    return nullptr;
  Type to = instruction.types[0], from = instruction.types[1];
  if (to.kind == Kind::tf32) return to_tf32;
  if (to.count == 2) return to_pair;
  if (from.is_float()) return from_float;
  if (instruction.saturates) return nullptr;
  return to.is_float() ? integer_to_float : integer_to_integer;
}
