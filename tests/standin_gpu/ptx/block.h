// A thread block as it runs (one Triton program), and what a handler sees of it.
#pragma once

#include <deque>
#include <type_traits>

#include "kernel.h"
#include "races.h"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

struct alignas(32) Register {
  u64 lanes[LANES];
  u64& operator[](int lane) { return lanes[lane]; }
};

struct AsyncCopy {
  u32 address;
  int bytes;
  u8 data[16];
};

struct Warp {
  struct Path {
    int next;  // instruction
    u32 lanes;
  };
  int number;
  std::vector<Register> registers;
  std::vector<Path> paths;  // several once lanes have diverged; the first one runs
  bool is_at_barrier;
  std::vector<AsyncCopy> uncommitted;
  std::deque<std::vector<AsyncCopy>> committed;
};

// Over the programs that ran. An instruction counts once for a whole warp.
struct Counts {
  u64 programs_run, instructions, longest_warp, barriers, shuffles, matrix_instructions;
  u64 shared_waves;  // turns of the 32 banks
  u64 loaded_bytes, loaded_sectors, stored_bytes, stored_sectors, races;
  std::string first_race;
};

struct Launch {
  u32 programs, threads, shared_bytes;
  std::vector<u64> arguments;
};

// Runs every `stride`-th program, one after another.
Counts run_kernel(Kernel& kernel, const Launch& launch, u32 stride);

struct Block {
  Kernel& kernel;
  std::vector<Warp> warps;
  std::vector<u8> shared, local;
  std::vector<u64> parameters;
  RaceDetector races;
  Counts counts{};
  std::pair<u64, u64> last_allocation{};

  Block(Kernel& kernel, const Launch& launch);
  void run(u32 program);

 private:
  void set_register(const char* name, u64 value);
  u64 run_until_barrier(Warp& warp);
};

// One instruction, for the lanes of one warp that execute it.
struct Step {
  Block& block;
  Warp& warp;
  const Instruction& instruction;
  u32 lanes;

  Type type() const { return instruction.type(); }
  int operand_count() const { return instruction.operands.size(); }
  int width(int number) const { return instruction.operands[number].size(); }
  Register& operand(int number, int element = 0) const {
    return warp.registers[instruction.operands[number][element]];
  }

  template <class Function>
  void each_lane(Function function) const {
    for (u32 left = lanes; left; left &= left - 1) function(__builtin_ctz(left));
  }

  // Sets the first operand to a function of the next few, in each lane.
  template <class Function>
  void compute(Function function) const {
    if constexpr (std::is_invocable_v<Function, u64>)
      assign(function, operand(1));
    else if constexpr (std::is_invocable_v<Function, u64, u64>)
      assign(function, operand(1), operand(2));
    else if constexpr (std::is_invocable_v<Function, u64, u64, u64>)
      assign(function, operand(1), operand(2), operand(3));
    else
      assign(function, operand(1), operand(2), operand(3), operand(4));
  }

  // These check bounds and alignment. Reading and writing shared memory also check for races.
  u8* locate(Space space, u64 address, int bytes, int lane = 0) const;
  void read(Space space, u64 address, int bytes, void* to, int lane = 0) const;
  void write(Space space, u64 address, int bytes, const void* from, int lane = 0) const;
  void count_waves(const u64* addresses, int count, int bytes) const;

  [[noreturn]] void fail(Fault::Code code, const std::string& what) const {
    throw Fault(code, what + " in " + instruction.text);
  }
  [[noreturn]] void refuse() const { fail(Fault::unsupported, "the stand-in lacks what is used"); }

 private:
  template <class Function, class... Sources>
  void assign(Function function, Sources&... sources) const {
    Register& result = operand(0);
    if (lanes != ALL_LANES) return each_lane([&](int i) { result[i] = function(sources[i]...); });
#pragma GCC ivdep
    for (int i = 0; i < LANES; i++) result[i] = function(sources[i]...);
  }
};

// Holds an instruction's rounding mode while it lives.
struct Rounding {
  bool is_directed;
  explicit Rounding(const Step& step) : is_directed(step.instruction.rounding != FE_TONEAREST) {
    if (is_directed) fesetround(step.instruction.rounding);
  }
  ~Rounding() {
    if (is_directed) fesetround(FE_TONEAREST);
  }
};

// The operator of a reduction across lanes, or of an atomic update.
using Combiner = u64 (*)(u64, u64, Type);
Combiner combiner_of(const Step& step);
