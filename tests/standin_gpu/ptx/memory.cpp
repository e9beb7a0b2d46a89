// Loads, stores, atomic updates and asynchronous copies, each checked and counted.
#include "block.h"

namespace {

// The distinct units of `unit` bytes in which the addresses lie.
int distinct_units(const u64* addresses, int count, int unit, u64* units) {
  for (int i = 0; i < count; i++) units[i] = addresses[i] / unit;
  std::sort(units, units + count);
  return std::unique(units, units + count) - units;
}

// The addresses of one instruction's lanes.
struct Accesses {
  u64 addresses[LANES];
  int count = 0;

  u64 add(u64 address) { return addresses[count++] = address; }

  void record(const Step& step, Space space, int bytes, bool is_load) const {
    if (space == Space::shared) step.count_waves(addresses, count, bytes);
    if (space != Space::global) return;
    Counts& counts = step.block.counts;
    u64 sectors[LANES];
    (is_load ? counts.loaded_bytes : counts.stored_bytes) += count * bytes;
    (is_load ? counts.loaded_sectors : counts.stored_sectors) +=
        distinct_units(addresses, count, 32, sectors);
  }
};

template <bool is_load>
void transfer(Step& step) {
  Space space = step.instruction.space;
  int data = is_load ? 0 : 1, size = step.type().bits / 8, bytes = size * step.width(data);
  Accesses accesses;
  step.each_lane([&](int lane) {
    u64 address = accesses.add(step.operand(1 - data)[lane] + step.instruction.offsets[0]);
    u8 buffer[40] = {};  // each element is moved as 8 bytes, of which the next overwrites the rest
    if (is_load) step.read(space, address, bytes, buffer, lane);
    for (int i = 0; i < step.width(data); i++) {
      u64& value = step.operand(data, i)[lane];
      is_load ? memcpy(&value, buffer + i * size, 8) : memcpy(buffer + i * size, &value, 8);
      if (is_load) value = integer(value, step.type());
    }
    if (!is_load) step.write(space, address, bytes, buffer, lane);
  });
  accesses.record(step, space, bytes, is_load);
}

// atom, which returns the old value in its first operand, and red, which lacks that operand.
template <bool returns>
void update_atomically(Step& step) {
  auto& it = step.instruction;
  Combiner combine = combiner_of(step);
  Type type = step.type();
  int size = type.bits * type.count / 8, data = step.operand_count() - 1;
  bool compares = it.has("cas");
  Accesses accesses;
  step.each_lane([&](int lane) {
    u64 address = accesses.add(step.operand(returns)[lane] + it.offsets[0]);
    u8* memory = step.locate(it.space, address, size * step.width(data), lane);
    if (it.space == Space::shared) step.block.races.update(address, step.warp.number, it);
    for (int i = 0; i < step.width(data); i++, memory += size) {
      u64 old = 0;
      memcpy(&old, memory, size);
      u64 updated = combine(old, step.operand(data, i)[lane], type);
      if (!compares || old == low_bits(step.operand(data - 1)[lane], type.bits))
        memcpy(memory, &updated, size);
      if (returns) step.operand(0, i)[lane] = old;
    }
  });
  accesses.record(step, it.space, size * step.width(data), false);
}

void convert_address(Step& step) {
  auto& it = step.instruction;
  if (it.space == Space::shared) step.refuse();
  step.each_lane([&](int lane) {
    u64 base = it.space == Space::local ? u64(step.locate(Space::local, 0, 1, lane)) : 0;
    step.operand(0)[lane] = step.operand(1)[lane] + (it.has("to") ? -base : base);
  });
}

// The destination holds junk until the copy's group is waited for.
void start_copy(Step& step) {
  Accesses sources, destinations;
  int bytes = step.operand(2)[0];
  u8 junk[16];
  memset(junk, 0xff, sizeof junk);
  step.each_lane([&](int lane) {
    auto& offsets = step.instruction.offsets;
    AsyncCopy copy{u32(destinations.add(step.operand(0)[lane] + offsets[0])), bytes, {}};
    if (u32 wanted = step.operand_count() > 3 ? step.operand(3)[lane] : bytes) {
      u64 source = sources.add(step.operand(1)[lane] + offsets[1]);
      memcpy(copy.data, step.locate(Space::global, source, bytes), wanted);
    }
    step.write(Space::shared, copy.address, bytes, junk);
    step.warp.uncommitted.push_back(copy);
  });
  sources.record(step, Space::global, bytes, true);
  destinations.record(step, Space::shared, bytes, false);
}

void commit_copies(Step& step) {
  step.warp.committed.push_back(std::move(step.warp.uncommitted));
  step.warp.uncommitted.clear();
}

void wait_for_copies(Step& step) {
  if (step.operand_count() == 0) commit_copies(step);
  size_t left = step.operand_count() ? step.operand(0)[0] : 0;
  for (auto& groups = step.warp.committed; groups.size() > left; groups.pop_front())
    for (auto& copy : groups.front())
      step.write(Space::shared, copy.address, copy.bytes, copy.data);
}

}  // namespace

u8* Step::locate(Space space, u64 address, int bytes, int lane) const {
  if (space == Space::parameter) return reinterpret_cast<u8*>(block.parameters.data()) + address;
  if (address % bytes) fail(Fault::misaligned, "a misaligned address");
  if (space == Space::local)
    return &block.local.at((warp.number * LANES + lane) * block.kernel.local_bytes + u32(address));
  if (space == Space::shared) {
    if (u32(address) < SHARED_START || u32(address) + u64(bytes) > block.shared.size())
      fail(Fault::illegal_address, "an address outside shared memory");
    return &block.shared[u32(address)];
  }
  bool is_local = space == Space::generic && address - u64(block.local.data()) < block.local.size();
  auto& around = block.last_allocation;
  if (!is_local && (address < around.first || address + bytes > around.second)) {
    around = allocation_around(address);
    if (address + bytes > around.second) fail(Fault::illegal_address, "an address out of bounds");
  }
  return reinterpret_cast<u8*>(address);
}

void Step::read(Space space, u64 address, int bytes, void* to, int lane) const {
  memcpy(to, locate(space, address, bytes, lane), bytes);
  if (space == Space::shared) block.races.read(address, bytes, warp.number, instruction);
}

void Step::write(Space space, u64 address, int bytes, const void* from, int lane) const {
  u8* memory = locate(space, address, bytes, lane);
  if (space == Space::shared)
    block.races.write(address, bytes, warp.number, memory, static_cast<const u8*>(from),
                      instruction);
  memcpy(memory, from, bytes);
}

// A wave serves 128 bytes, one word from each bank. This is a lower bound: lanes group freely.
void Step::count_waves(const u64* addresses, int count, int bytes) const {
  int unit = std::max(bytes, 4), demand[LANES] = {}, waves = 0;
  u64 units[LANES];
  for (int i = distinct_units(addresses, count, unit, units); i--;)
    waves = std::max(waves, ++demand[units[i] % (128 / unit)]);
  block.counts.shared_waves += waves;
}

Handler memory_handler(const Instruction& instruction) {
  static const Handlers copies = {
      {"ca", start_copy},
      {"cg", start_copy},
      {"commit_group", commit_copies},
      {"wait_group", wait_for_copies},
      {"wait_all", wait_for_copies},
  };
  static const Handlers others = {
      {"ld", transfer<true>},
      {"st", transfer<false>},
      {"atom", update_atomically<true>},
      {"red", update_atomically<false>},
      {"cvta", convert_address},
  };
  if (instruction.opcode != "cp") return lookup(others, instruction.opcode);
  return instruction.has("bulk") ? nullptr : lookup_modifier(copies, instruction);
}
