// Floating-point arithmetic and comparisons. Approximate instructions are exact here.
#include <functional>

#include "block.h"

namespace {

double flushed(double x, const Step& step) {
  bool is_flushed = step.instruction.flushes && std::fabs(x) < step.type().smallest_normal();
  return is_flushed ? std::copysign(0, x) : x;
}

// `half` picks one of a pair.
double source(const Step& step, int operand, int lane, int half) {
  Type type = step.type();
  return flushed(decode(step.operand(operand)[lane] >> half * type.bits, type), step);
}

// Computes in double, which has enough digits that rounding again to a narrower type is harmless.
template <class Function>
void compute_floats(Step& step, Function function) {
  Rounding rounding(step);
  Type type = step.type();
  step.each_lane([&](int lane) {
    u64 result = 0;
    for (int half = 0; half < type.count; half++) {
      auto x = [&](int operand) { return source(step, operand, lane, half); };
      double y;
      if constexpr (std::is_invocable_v<Function, double>)
        y = function(x(1));
      else if constexpr (std::is_invocable_v<Function, double, double>)
        y = function(x(1), x(2));
      else
        y = function(x(1), x(2), x(3));
      if (step.instruction.saturates) y = y > 0 ? std::min(y, 1.0) : 0;
      result |= encode(flushed(y, step), type) << half * type.bits;
    }
    step.operand(0)[lane] = result;
  });
}

// The most common case, which the compiler can vectorise.
bool is_plain_float32(const Step& step) {
  auto& it = step.instruction;
  return it.type().bits == 32 && it.type().count == 1 && it.rounding == FE_TONEAREST &&
         !it.flushes && !it.saturates;
}

template <class Operator>
void arithmetic(Step& step) {
  if (!is_plain_float32(step))
    return compute_floats(step, [](double a, double b) { return Operator()(a, b); });
  step.compute([](u64 a, u64 b) { return bits_of(Operator()(as_float(a), as_float(b))); });
}

void multiply_add(Step& step) {
  if (is_plain_float32(step))
    return step.compute([](u64 a, u64 b, u64 c) {
      return bits_of(std::fmaf(as_float(a), as_float(b), as_float(c)));
    });
  compute_floats(step, [bits = step.type().bits](double a, double b, double c) {
    return bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
  });
}

template <double function(double)>
void unary(Step& step) {
  compute_floats(step, [](double a) { return function(a); });
}

// The approximations in float64 give only the upper half of the result.
template <double function(double)>
void coarse(Step& step) {
  unary<function>(step);
  if (step.type().bits == 64 && step.instruction.flushes)
    step.each_lane([&](int lane) { step.operand(0)[lane] &= ~0xffffffffull; });
}

double negative(double x) { return -x; }
double reciprocal(double x) { return 1 / x; }
double reciprocal_root(double x) { return 1 / std::sqrt(x); }

void copy_sign(Step& step) {
  compute_floats(step,
                 [](double sign, double magnitude) { return std::copysign(magnitude, sign); });
}

template <bool is_minimum>
void float_extremum(Step& step) {
  if (step.operand_count() > 3) step.refuse();
  compute_floats(step, [keeps_nan = step.instruction.has("NaN")](double a, double b) -> double {
    if (std::isnan(a) || std::isnan(b)) return keeps_nan ? NAN : std::isnan(a) ? b : a;
    bool is_less = a == b ? std::signbit(a) : a < b;
    return is_less == is_minimum ? a : b;
  });
}

// A comparison is the set of outcomes for which it holds.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <int outcomes>
void compare_floats(Step& step) {
  int count = step.type().count;
  step.each_lane([&](int lane) {
    for (int half = 0; half < count; half++) {
      double a = source(step, 1, lane, half), b = source(step, 2, lane, half);
      bool holds = outcomes & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED);
      step.operand(0, half)[lane] = holds;
      if (count < step.width(0)) step.operand(0, 1)[lane] = !holds;
    }
  });
}

}  // namespace

Handler float_handler(const Instruction& instruction) {
  static const Handlers comparisons = {
      {"eq", compare_floats<EQUAL>},
      {"ne", compare_floats<LESS | GREATER>},
      {"lt", compare_floats<LESS>},
      {"le", compare_floats<LESS | EQUAL>},
      {"gt", compare_floats<GREATER>},
      {"ge", compare_floats<GREATER | EQUAL>},
      {"num", compare_floats<LESS | EQUAL | GREATER>},
      {"equ", compare_floats<UNORDERED | EQUAL>},
      {"neu", compare_floats<UNORDERED | LESS | GREATER>},
      {"ltu", compare_floats<UNORDERED | LESS>},
      {"leu", compare_floats<UNORDERED | LESS | EQUAL>},
      {"gtu", compare_floats<UNORDERED | GREATER>},
      {"geu", compare_floats<UNORDERED | GREATER | EQUAL>},
      {"nan", compare_floats<UNORDERED>},
  };
  static const Handlers others = {
      {"add", arithmetic<std::plus<>>},
      {"sub", arithmetic<std::minus<>>},
      {"mul", arithmetic<std::multiplies<>>},
      {"div", arithmetic<std::divides<>>},
      {"fma", multiply_add},
      {"mad", multiply_add},
      {"neg", unary<negative>},
      {"abs", unary<fabs>},
      {"min", float_extremum<true>},
      {"max", float_extremum<false>},
      {"copysign", copy_sign},
      {"sqrt", unary<sqrt>},
      {"rsqrt", coarse<reciprocal_root>},
      {"rcp", coarse<reciprocal>},
      {"ex2", unary<exp2>},
      {"lg2", unary<log2>},
      {"sin", unary<sin>},
      {"cos", unary<cos>},
      {"tanh", unary<tanh>},
  };
  if (!instruction.type().is_float() || instruction.has("relu") || instruction.has("xorsign"))
    return nullptr;
  if (instruction.opcode != "setp") return lookup(others, instruction.opcode);
  return instruction.operands.size() == 3 ? lookup_modifier(comparisons, instruction) : nullptr;
}
