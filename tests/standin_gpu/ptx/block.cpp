// Runs programs: warps take turns between barriers, and the lanes of a warp diverge and rejoin.
#include "block.h"

namespace {

constexpr u64 JUNK = 0xffc0dead7fc0dead;  // a NaN as a float32 and as either half of a pair
constexpr u64 MOST_INSTRUCTIONS = 2'000'000'000;

// Joins the paths that have met. The earliest runs next, unless it must wait for other lanes.
void choose_path(std::vector<Warp::Path>& paths, const Kernel& kernel) {
  std::sort(paths.begin(), paths.end(), [](auto& a, auto& b) { return a.next < b.next; });
  for (size_t i = paths.size() - 1; i > 0; i--) {
    if (paths[i].next != paths[i - 1].next) continue;
    paths[i - 1].lanes |= paths[i].lanes;
    paths.erase(paths.begin() + i);
  }
  for (auto& path : paths)
    if (!kernel.code[path.next].is_collective) return std::swap(path, paths[0]);
}

u32 lanes_that_pass(const Instruction& instruction, Warp& warp) {
  if (instruction.guard < 0) return ALL_LANES;
  u32 lanes = 0;
  for (int i = 0; i < LANES; i++) lanes |= u32(warp.registers[instruction.guard][i] & 1) << i;
  return instruction.guard_is_negated ? ~lanes : lanes;
}

void branch(Step& step) {
  auto& paths = step.warp.paths;
  if (step.lanes == paths[0].lanes) {
    paths[0].next = step.instruction.target;
  } else {
    paths[0].lanes &= ~step.lanes;
    paths.push_back({step.instruction.target, step.lanes});
  }
}

void leave(Step& step) {
  auto& paths = step.warp.paths;
  if (!(paths[0].lanes &= ~step.lanes)) paths.erase(paths.begin());
}

void call(Step& step) {
  if (step.instruction.text.find("__assertfail") == std::string::npos) step.refuse();
  throw Fault(Fault::assertion, "an assertion failed");
}

}  // namespace

Handler control_handler(const Instruction& instruction) {
  static const Handlers handlers = {
      {"bra", branch},
      {"ret", leave},
      {"exit", leave},
      {"call", call},
      {"trap", [](Step& step) { step.fail(Fault::illegal_instruction, "a trap"); }},
      {"fence", [](Step&) {}},
      {"membar", [](Step&) {}},
  };
  return lookup(handlers, instruction.opcode);
}

Block::Block(Kernel& kernel, const Launch& launch)
    : kernel(kernel),
      warps(launch.threads / LANES),
      shared(SHARED_START + launch.shared_bytes),
      local(launch.threads * kernel.local_bytes),
      parameters(launch.arguments),
      races(shared.size()) {
  parameters.push_back(0);  // where the arguments of calls go
  Register junk;
  std::fill_n(junk.lanes, LANES, JUNK);
  for (Warp& warp : warps) {
    warp.number = &warp - warps.data();
    warp.registers.assign(kernel.registers.size(), junk);
    for (auto [number, value] : kernel.constants)
      std::fill_n(warp.registers[number].lanes, LANES, value);
    for (auto [name, first] : {std::pair{"%laneid", 0}, {"%tid.x", warp.number * LANES}})
      if (auto found = kernel.registers.find(name); found != kernel.registers.end())
        for (int i = 0; i < LANES; i++) warp.registers[found->second][i] = first + i;
  }
  set_register("%ntid.x", launch.threads);
  set_register("%nctaid.x", launch.programs);
  for (auto name : {"%tid.y", "%tid.z", "%ctaid.y", "%ctaid.z"}) set_register(name, 0);
}

void Block::set_register(const char* name, u64 value) {
  if (auto found = kernel.registers.find(name); found != kernel.registers.end())
    for (Warp& warp : warps) std::fill_n(warp.registers[found->second].lanes, LANES, value);
}

void Block::run(u32 program) {
  set_register("%ctaid.x", program);
  std::fill(shared.begin(), shared.end(), 0xff);
  for (Warp& warp : warps) {
    warp.paths = {{0, ALL_LANES}};
    warp.uncommitted.clear();
    warp.committed.clear();
  }
  std::vector<u64> executed(warps.size());
  for (bool is_live = true; is_live; races.pass_barrier()) {
    is_live = false;
    for (size_t turn = 0; turn < warps.size(); turn++) {
      // The order alternates by program, so that a result which depends on it goes wrong.
      Warp& warp = warps[program % 2 ? turn : warps.size() - 1 - turn];
      executed[warp.number] += run_until_barrier(warp);
      if (executed[warp.number] >= MOST_INSTRUCTIONS) throw Fault(Fault::timeout, "endless loop");
      is_live |= !warp.paths.empty();
    }
  }
  counts.programs_run++;
  for (u64 count : executed) {
    counts.instructions += count;
    counts.longest_warp = std::max(counts.longest_warp, count);
  }
}

u64 Block::run_until_barrier(Warp& warp) {
  u64 executed = 0;
  warp.is_at_barrier = false;
  for (; !warp.paths.empty() && !warp.is_at_barrier && executed < MOST_INSTRUCTIONS; executed++) {
    if (warp.paths.size() > 1) choose_path(warp.paths, kernel);
    Instruction& instruction = kernel.code.at(warp.paths[0].next++);
    instruction.executions++;
    Step step{*this, warp, instruction, warp.paths[0].lanes & lanes_that_pass(instruction, warp)};
    if (step.lanes) instruction.run(step);
  }
  return executed;
}

Counts run_kernel(Kernel& kernel, const Launch& launch, u32 stride) {
  for (auto& instruction : kernel.code) instruction.executions = 0;
  Block block(kernel, launch);
  // Backwards, as nothing promises that a GPU starts with the first.
  for (s64 program = s64(launch.programs) - 1; program >= 0; program -= stride) block.run(program);
  block.counts.races = block.races.races;
  block.counts.first_race = block.races.first;
  return block.counts;
}
