// A parsed PTX kernel.
#pragma once

#include <cfenv>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "numbers.h"

// What stops a kernel. The codes are CUDA's.
struct Fault : std::runtime_error {
  enum Code {
    illegal_address = 700,
    timeout = 702,
    assertion = 710,
    illegal_instruction = 715,
    misaligned = 716,
    unsupported = 801,
  } code;

  Fault(Code code, const std::string& message) : runtime_error(message), code(code) {}
};

// Device memory is host memory. This has the size of each allocation, by its address.
inline std::map<u64, u64> allocations;

inline std::pair<u64, u64> allocation_around(u64 address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return {0, 0};
  auto [start, size] = *--after;
  return address < start + size ? std::pair{start, start + size} : std::pair<u64, u64>{0, 0};
}

constexpr u32 SHARED_START = 1024;  // as on a GPU, where the first KiB is reserved

enum class Space { generic, global, shared, local, parameter };

struct Step;
using Handler = void (*)(Step&);
using Handlers = std::unordered_map<std::string, Handler>;

struct Instruction {
  std::string text;
  std::string opcode;                  // "ld" of "ld.global.v4.b32"
  std::vector<std::string> modifiers;  // and the rest of it
  Handler run = nullptr;
  bool is_collective = false;  // whether lanes wait for each other before it

  std::vector<Type> types;
  Space space = Space::generic;
  int rounding = FE_TONEAREST;
  bool flushes = false;    // .ftz
  bool saturates = false;  // .sat

  int guard = -1;  // the register of its predicate
  bool guard_is_negated = false;
  std::vector<std::vector<int>> operands;  // registers: several for {a, b} and for a|b
  std::vector<s64> offsets;                // of each operand that is an address
  int target = 0;                          // of a branch

  u64 executions = 0;  // in the latest launch

  Type type() const { return types.empty() ? Type{} : types[0]; }
  bool has(std::string_view modifier) const {
    return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end();
  }
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::unordered_map<std::string, int> registers;
  std::vector<std::pair<int, u64>> constants;  // immediates and symbols are registers too
  std::vector<int> parameter_bytes;
  u32 local_bytes = 0;
  u32 threads = 0;
  u32 most_shared_bytes = 48 << 10;
};

Kernel parse_ptx(const std::string& source);

// Each gives the handler for an instruction of its kind, or null.
Handler control_handler(const Instruction&);
Handler collective_handler(const Instruction&);
Handler matrix_handler(const Instruction&);
Handler memory_handler(const Instruction&);
Handler conversion_handler(const Instruction&);
Handler float_handler(const Instruction&);
Handler integer_handler(const Instruction&);

inline Handler lookup(const Handlers& handlers, const std::string& name) {
  auto found = handlers.find(name);
  return found == handlers.end() ? nullptr : found->second;
}

// For an instruction whose modifier says what it does, such as setp.lt.
inline Handler lookup_modifier(const Handlers& handlers, const Instruction& instruction) {
  for (auto& modifier : instruction.modifiers)
    if (Handler handler = lookup(handlers, modifier)) return handler;
  return nullptr;
}
