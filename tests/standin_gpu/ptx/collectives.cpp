// What the lanes of a warp, or the warps of a block, do together.
#include "block.h"

namespace {

enum class Shuffle { up, down, butterfly, index };

template <Shuffle mode>
void shuffle(Step& step) {
  step.block.counts.shuffles++;
  Register values = step.operand(1);
  step.each_lane([&](int lane) {
    if (u32(step.operand(4)[lane]) != step.lanes)
      step.fail(Fault::illegal_instruction, "missing lanes");
    int by = step.operand(2)[lane] & 31, control = step.operand(3)[lane];
    int segment = control >> 8 & 31, limit = (lane & segment) | (control & 31 & ~segment);
    int from = mode == Shuffle::up          ? lane - by
               : mode == Shuffle::down      ? lane + by
               : mode == Shuffle::butterfly ? lane ^ by
                                            : (lane & segment) | (by & ~segment);
    bool exists = mode == Shuffle::up ? from >= limit : from <= limit;
    step.operand(0)[lane] = values[exists ? from : lane];
    if (step.width(0) > 1) step.operand(0, 1)[lane] = exists;
  });
}

void reduce_lanes(Step& step) {
  step.block.counts.shuffles++;
  Combiner combine = combiner_of(step);
  Register values = step.operand(1);
  u32 group = 0;
  u64 result = 0;
  step.each_lane([&](int lane) {
    if (u32 members = step.operand(2)[lane]; members != group) {
      if ((group = members) & ~step.lanes) step.fail(Fault::illegal_instruction, "missing lanes");
      result = values[__builtin_ctz(members)];
      while (members &= members - 1)
        result = combine(result, values[__builtin_ctz(members)], step.type());
    }
    step.operand(0)[lane] = result;
  });
}

void vote(Step& step) {
  u32 ayes = 0;
  step.each_lane([&](int lane) { ayes |= u32(step.operand(1)[lane] & 1) << lane; });
  auto& it = step.instruction;
  bool any = ayes != 0, all = ayes == step.lanes;
  u64 result = it.has("ballot") ? ayes : it.has("any") ? any : it.has("all") ? all : all || !any;
  step.each_lane([&](int lane) { step.operand(0)[lane] = result; });
}

void active_lanes(Step& step) {
  step.each_lane([&](int lane) { step.operand(0)[lane] = step.lanes; });
}

void elect(Step& step) {
  int leader = __builtin_ctz(step.lanes);
  step.each_lane([&](int lane) {
    step.operand(0)[lane] = leader;
    step.operand(0, 1)[lane] = lane == leader;
  });
}

void barrier(Step& step) {
  if (step.instruction.has("warp")) return;
  if (step.operand_count() > 1) step.refuse();
  if (step.lanes != ALL_LANES) step.fail(Fault::illegal_instruction, "missing lanes");
  step.block.counts.barriers++;
  step.warp.is_at_barrier = true;
}

u64 sum_of(u64 a, u64 b, Type type) {
  if (!type.is_float()) return a + b;
  u64 result = 0;
  for (int shift = 0; shift < type.count * type.bits; shift += type.bits)
    result |= encode(decode(a >> shift, type) + decode(b >> shift, type), type) << shift;
  return result;
}

}  // namespace

Combiner combiner_of(const Step& step) {
  auto& it = step.instruction;
  if (it.has("add")) return sum_of;
  if (it.type().is_float()) step.refuse();
  if (it.has("min"))
    return [](u64 a, u64 b, Type t) { return ordinal(a, t) < ordinal(b, t) ? a : b; };
  if (it.has("max"))
    return [](u64 a, u64 b, Type t) { return ordinal(a, t) > ordinal(b, t) ? a : b; };
  if (it.has("and")) return [](u64 a, u64 b, Type) { return a & b; };
  if (it.has("or")) return [](u64 a, u64 b, Type) { return a | b; };
  if (it.has("xor")) return [](u64 a, u64 b, Type) { return a ^ b; };
  if (it.has("exch") || it.has("cas")) return [](u64, u64 b, Type) { return b; };
  step.refuse();
}

Handler collective_handler(const Instruction& instruction) {
  static const Handlers shuffles = {
      {"up", shuffle<Shuffle::up>},
      {"down", shuffle<Shuffle::down>},
      {"bfly", shuffle<Shuffle::butterfly>},
      {"idx", shuffle<Shuffle::index>},
  };
  static const Handlers others = {
      {"redux", reduce_lanes}, {"vote", vote},   {"activemask", active_lanes},
      {"elect", elect},        {"bar", barrier}, {"barrier", barrier},
  };
  if (instruction.opcode == "shfl") return lookup_modifier(shuffles, instruction);
  return lookup(others, instruction.opcode);
}
