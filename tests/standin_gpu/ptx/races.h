// Finds warps that meet in shared memory with no barrier between them.
#pragma once

#include "kernel.h"

class RaceDetector {
 public:
  u64 races = 0;
  std::string first;  // the instruction at the first race

  explicit RaceDetector(size_t bytes) : history(bytes) {}

  void pass_barrier() { now++; }

  void read(u32 address, int bytes, int warp, const Instruction& by) {
    for (Byte* byte = &history[address]; bytes--; byte++) {
      if (byte->written == now && byte->writer != warp) report(by);
      byte->reader = byte->read == now && byte->reader != warp ? SEVERAL : warp;
      byte->read = now;
    }
  }

  // Writing what is already there is no race: warps that hold copies of a value all store it.
  void write(u32 address, int bytes, int warp, const u8* before, const u8* after,
             const Instruction& by) {
    for (int i = 0; i < bytes; i++) {
      Byte& byte = history[address + i];
      bool changes = before[i] != after[i];
      bool is_shared =
          (byte.written == now && byte.writer != warp) || (byte.read == now && byte.reader != warp);
      if (changes && is_shared) report(by);
      if (changes || byte.written != now) byte.writer = warp;
      byte.written = now;
    }
  }

  // Atomic updates race with plain writes, but not with each other.
  void update(u32 address, int warp, const Instruction& by) {
    if (history[address].written == now && history[address].writer != warp) report(by);
  }

 private:
  static constexpr u8 SEVERAL = 255;
  struct Byte {
    u32 written, read;  // when, in barriers passed
    u8 writer, reader;
  };
  std::vector<Byte> history;
  u32 now = 1;

  void report(const Instruction& by) {
    if (races++ == 0) first = by.text;
  }
};
