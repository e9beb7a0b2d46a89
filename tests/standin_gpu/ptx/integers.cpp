// Integer arithmetic, comparisons, and operations on bits.
#include <functional>

#include "block.h"

namespace {

template <class Operator>
void binary(Step& step) {
  step.compute([](u64 a, u64 b) { return Operator()(a, b); });
}

template <class Comparison>
void compare_integers(Step& step) {
  step.compute(
      [t = step.type()](u64 a, u64 b) { return Comparison()(ordinal(a, t), ordinal(b, t)); });
}

template <class Comparison>
void integer_extremum(Step& step) {
  step.compute([t = step.type()](u64 a, u64 b) {
    return Comparison()(ordinal(a, t), ordinal(b, t)) ? a : b;
  });
}

u64 low_product(u64 a, u64 b, Type) { return a * b; }
u64 wide_product(u64 a, u64 b, Type type) { return u64(integer(a, type)) * integer(b, type); }
u64 high_product(u64 a, u64 b, Type type) {
  if (type.is_signed()) return __int128(integer(a, type)) * integer(b, type) >> type.bits;
  return __uint128_t(low_bits(a, type.bits)) * low_bits(b, type.bits) >> type.bits;
}

// mul, and mad, which has one more operand to add.
template <u64 product(u64, u64, Type)>
void multiply(Step& step) {
  Type type = step.type();
  if (step.operand_count() == 3)
    return step.compute([=](u64 a, u64 b) { return product(a, b, type); });
  step.compute([=](u64 a, u64 b, u64 c) { return product(a, b, type) + c; });
}

template <bool wants_remainder>
void divide(Step& step) {
  step.compute([type = step.type()](u64 a, u64 b) -> u64 {
    s64 x = integer(a, type), y = integer(b, type);
    if (y == 0) return ~0ull;
    u64 quotient = !type.is_signed() ? u64(x) / u64(y) : y == -1 ? -u64(x) : u64(x / y);
    return wants_remainder ? x - quotient * y : quotient;
  });
}

void absolute(Step& step) {
  step.compute([type = step.type()](u64 a) { return integer(a, type) < 0 ? -a : a; });
}

void shift_left(Step& step) {
  step.compute([](u64 a, u64 by) { return u32(by) > 63 ? 0 : a << (by & 63); });
}

u64 shifted_right(u64 x, u32 by, Type type) {
  if (type.is_signed()) return integer(x, type) >> std::min(by, 63u);
  return by > 63 ? 0 : low_bits(x, type.bits) >> by;
}

void shift_right(Step& step) {
  step.compute([type = step.type()](u64 a, u64 by) { return shifted_right(a, by, type); });
}

void funnel_shift(Step& step) {
  bool is_left = step.instruction.has("l"), wraps = step.instruction.has("wrap");
  step.compute([=](u64 low, u64 high, u64 by) {
    u64 both = high << 32 | u32(low), amount = wraps ? by & 31 : std::min(u32(by), 32u);
    return is_left ? both << amount >> 32 : both >> amount;
  });
}

void extract_field(Step& step) {
  step.compute([type = step.type()](u64 a, u64 start, u64 length) {
    Type field{type.kind, std::min<int>(u8(length), 64)};
    return field.bits ? integer(shifted_right(a, u8(start), type), field) : 0;
  });
}

void insert_field(Step& step) {
  step.compute([](u64 field, u64 into, u64 start, u64 length) {
    if (u8(start) > 63 || u8(length) == 0) return into;
    u64 mask = low_bits(~0ull, std::min<int>(u8(length), 64)) << u8(start);
    return (into & ~mask) | (field << u8(start) & mask);
  });
}

void permute_bytes(Step& step) {
  if (step.instruction.modifiers.size() > 1) step.refuse();
  step.compute([](u64 low, u64 high, u64 selectors) {
    u64 both = high << 32 | u32(low), result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
      u8 byte = both >> 8 * (selectors & 7), sign = byte & 128 ? 255 : 0;
      result |= u64(selectors & 8 ? sign : byte) << 8 * i;
    }
    return result;
  });
}

void count_ones(Step& step) {
  step.compute(
      [bits = step.type().bits](u64 a) { return __builtin_popcountll(low_bits(a, bits)); });
}

void count_leading_zeros(Step& step) {
  step.compute([bits = step.type().bits](u64 a) {
    return low_bits(a, bits) ? __builtin_clzll(a << (64 - bits)) : bits;
  });
}

void reverse_bits(Step& step) {
  step.compute([bits = step.type().bits](u64 a) {
    u64 result = 0;
    for (int i = 0; i < bits; i++) result = result << 1 | (a >> i & 1);
    return result;
  });
}

void truth_table(Step& step) {
  step.compute([](u64 a, u64 b, u64 c, u64 table) {
    u64 result = 0;
    for (int row = 0; row < 8; row++)
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

template <int terms>
void packed_dot(Step& step) {
  Type left{step.type().kind, 32 / terms}, right{step.instruction.types[1].kind, 8};
  int first_byte = step.instruction.has("hi") ? 2 : 0;
  step.compute([=](u64 a, u64 b, u64 total) {
    for (int i = 0; i < terms; i++)
      total += integer(a >> left.bits * i, left) * integer(b >> 8 * (first_byte + i), right);
    return total;
  });
}

}  // namespace

Handler integer_handler(const Instruction& instruction) {
  static const Handlers comparisons = {
      {"eq", compare_integers<std::equal_to<>>},
      {"ne", compare_integers<std::not_equal_to<>>},
      {"lt", compare_integers<std::less<>>},
      {"lo", compare_integers<std::less<>>},
      {"le", compare_integers<std::less_equal<>>},
      {"ls", compare_integers<std::less_equal<>>},
      {"gt", compare_integers<std::greater<>>},
      {"hi", compare_integers<std::greater<>>},
      {"ge", compare_integers<std::greater_equal<>>},
      {"hs", compare_integers<std::greater_equal<>>},
  };
  static const Handlers products = {
      {"lo", multiply<low_product>},
      {"hi", multiply<high_product>},
      {"wide", multiply<wide_product>},
  };
  static const Handlers others = {
      {"add", binary<std::plus<>>},
      {"sub", binary<std::minus<>>},
      {"div", divide<false>},
      {"rem", divide<true>},
      {"neg", [](Step& step) { step.compute([](u64 a) { return -a; }); }},
      {"abs", absolute},
      {"min", integer_extremum<std::less<>>},
      {"max", integer_extremum<std::greater<>>},
      {"and", binary<std::bit_and<>>},
      {"or", binary<std::bit_or<>>},
      {"xor", binary<std::bit_xor<>>},
      {"not", [](Step& step) { step.compute([](u64 a) { return ~a; }); }},
      {"shl", shift_left},
      {"shr", shift_right},
      {"shf", funnel_shift},
      {"bfe", extract_field},
      {"bfi", insert_field},
      {"prmt", permute_bytes},
      {"popc", count_ones},
      {"clz", count_leading_zeros},
      {"brev", reverse_bits},
      {"lop3", truth_table},
      {"dp2a", packed_dot<2>},
      {"dp4a", packed_dot<4>},
  };
  Type type = instruction.type();
  bool is_plain = !instruction.saturates && !instruction.has("cc") && !instruction.has("relu");
  if (type.is_float() || type.count > 1 || !is_plain) return nullptr;
  if (instruction.opcode == "setp") {
    bool sets_one = instruction.operands.size() == 3 && instruction.operands[0].size() == 1;
    return sets_one ? lookup_modifier(comparisons, instruction) : nullptr;
  }
  if (instruction.opcode == "mul" || instruction.opcode == "mad")
    return lookup_modifier(products, instruction);
  return lookup(others, instruction.opcode);
}
