// Tensor cores: ldmatrix, stmatrix, mma and wgmma. A product is summed in double and rounded once.
#include "block.h"

namespace {

// Each of up to four 8 x 8 matrices of halves has the addresses of its rows in eight lanes.
template <bool is_load>
void transfer_matrices(Step& step) {
  int data = is_load ? 0 : 1;
  bool is_transposed = step.instruction.has("trans");
  Register addresses = step.operand(1 - data);
  for (u64& address : addresses.lanes) address += step.instruction.offsets[0];
  for (int matrix = 0; matrix < step.width(data); matrix++) {
    step.count_waves(&addresses[8 * matrix], 8, 16);
    for (int row = 0; row < 8; row++) {
      u16 halves[8];
      if (is_load) step.read(Space::shared, addresses[8 * matrix + row], 16, halves);
      for (int column = 0; column < 8; column++) {
        int y = is_transposed ? column : row, x = is_transposed ? row : column;
        u16& held = reinterpret_cast<u16*>(&step.operand(data, matrix)[y * 4 + x / 2])[x % 2];
        is_load ? held = halves[column] : halves[column] = held;
      }
      if (!is_load) step.write(Space::shared, addresses[8 * matrix + row], 16, halves);
    }
  }
}

double number(u64 bits, Type type) {
  return type.is_float() ? decode(bits, type) : integer(bits, type);
}

// One warp's share of a product: 16 rows, and up to 256 columns.
struct Product {
  using Rows = double (*)[32];
  Step& step;
  int columns, depth;
  double left[16][32], right[256][32];  // each with its depth innermost

  explicit Product(Step& step) : step(step) {
    int rows = 0;
    for (auto& modifier : step.instruction.modifiers)
      sscanf(modifier.c_str(), "m%dn%dk%d", &rows, &columns, &depth);
    if (step.type().bits < 32 || step.instruction.types.size() < 3 || depth > 32) step.refuse();
    step.block.counts.matrix_instructions++;
  }

  // A register is 8 rows of 4 lanes. Those of the left operand alternate between two sets of rows.
  void from_registers(Rows rows, int operand, int row_sets) {
    Type type = step.instruction.types[operand];
    int packed = std::max(1, 32 / type.bits);
    for (int i = 0; i < step.width(operand); i++)
      for (int lane = 0; lane < LANES; lane++)
        for (int piece = 0; piece < packed; piece++)
          rows[lane / 4 + 8 * (i % row_sets)][(lane % 4 + 4 * (i / row_sets)) * packed + piece] =
              number(step.operand(operand, i)[lane] >> piece * type.bits, type);
  }

  // The operand is a descriptor of swizzled tiles in shared memory.
  void from_shared(Rows rows, int operand, int first_row, int count, bool is_transposed) {
    Type type = step.instruction.types[operand];
    u64 descriptor = step.operand(operand)[0];
    auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) << 4; };
    u32 start = field(0), leading = field(16), stride = field(32), swizzle = descriptor >> 62;
    u32 size = type.bits / 8, width = swizzle ? 256 >> swizzle : 16;
    for (u32 row = first_row; row < u32(first_row + count); row++)
      for (u32 k = 0; k < u32(depth); k++) {
        u32 address = start;
        if (is_transposed) {
          address += row * size % width + row * size / width * (swizzle ? leading : stride);
          address += k % 8 * width + k / 8 * (swizzle ? stride : leading);
        } else {
          address += row % 8 * width + row / 8 * stride;
          address += swizzle ? k * size : k * size % 16 + k * size / 16 * leading;
        }
        address ^= (address >> 7 & (width / 16 - 1)) << 4;
        u64 bits = 0;
        step.read(Space::shared, address, size, &bits);
        rows[row - first_row][k] = number(bits, type);
      }
  }

  // `addend` is the operand that the sums start from, or -1.
  void accumulate(int addend) {
    Type type = step.type();
    for (int i = 0; i < step.width(0); i++)
      for (int lane = 0; lane < LANES; lane++) {
        double* row = left[lane / 4 + 8 * (i / 2 % 2)];
        double* column = right[i / 4 * 8 + lane % 4 * 2 + i % 2];
        double total = addend < 0 ? 0 : number(step.operand(addend, i)[lane], type);
        for (int k = 0; k < depth; k++) total += row[k] * column[k];
        step.operand(0, i)[lane] = type.is_float() ? encode(total, type) : s64(total);
      }
  }
};

void warp_product(Step& step) {
  Product product(step);
  bool has_16_rows = step.width(0) > 2;
  product.from_registers(product.left, 1, has_16_rows ? 2 : 1);
  product.from_registers(product.right, 2, 1);
  product.accumulate(3);
}

// It is done at once, so its fences and waits have nothing to do.
void warp_group_product(Step& step) {
  if (!step.instruction.has("mma_async")) return;
  Product product(step);
  bool may_transpose = step.instruction.types[1].bits == 16;
  int last = step.operand_count() - 1;
  if (step.width(1) > 1)
    product.from_registers(product.left, 1, 2);
  else
    product.from_shared(product.left, 1, step.warp.number % 4 * 16, 16,
                        may_transpose && step.operand(last - 1)[0]);
  product.from_shared(product.right, 2, 0, product.columns, may_transpose && step.operand(last)[0]);
  product.accumulate(step.operand(3)[0] & 1 ? 0 : -1);
}

}  // namespace

Handler matrix_handler(const Instruction& instruction) {
  static const Handlers handlers = {
      {"ldmatrix", transfer_matrices<true>},
      {"stmatrix", transfer_matrices<false>},
      {"mma", warp_product},
      {"wgmma", warp_group_product},
  };
  return lookup(handlers, instruction.opcode);
}
