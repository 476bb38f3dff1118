// Executes the AMX instructions that the compiler really emitted, from a SIGILL handler. It aborts
// where the hardware would fault: with no configuration, or on tiles whose shapes do not fit.
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

thread_local Config config;
thread_local uint8_t tiles[8][16][64];

void insist(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "AMX emulation: %s\n", what);
  std::abort();
}

// A three-byte VEX instruction of map 0F38.
struct Instruction {
  enum Prefix { kNone, k66, kF3, kF2 };
  int prefix, opcode, reg, rm, vvvv, length = 5;
  bool in_memory;
  uint8_t* address = nullptr;  // Base and displacement.
  int64_t index = 0;           // Scaled: the stride of a tile load.

  Instruction(const uint8_t* code, const greg_t* registers) {
    static constexpr int kSlots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                     REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                     REG_R12, REG_R13, REG_R14, REG_R15};
    insist(code[0] == 0xc4 && (code[1] & 31) == 2, "an illegal instruction that is not AMX");
    const int mod = code[4] >> 6, high_index = code[1] & 64 ? 0 : 8,
              high_base = code[1] & 32 ? 0 : 8;
    prefix = code[2] & 3, vvvv = ~code[2] >> 3 & 15, opcode = code[3];
    reg = code[4] >> 3 & 7, rm = code[4] & 7, in_memory = mod != 3;
    if (!in_memory) return;
    int base = rm;
    if (rm == 4) {
      const int sib = code[length++], number = (sib >> 3 & 7) + high_index;
      base = sib & 7;
      if (number != 4) index = registers[kSlots[number]] << (sib >> 6);
    }
    const bool no_base = mod == 0 && base == 5;
    int32_t displacement = mod == 1 ? int8_t(code[length++]) : 0;
    if (mod == 2 || no_base) std::memcpy(&displacement, code + length, 4), length += 4;
    const int64_t start = !no_base  ? registers[kSlots[base + high_base]]
                          : rm == 5 ? int64_t(code + length)
                                    : 0;
    address = reinterpret_cast<uint8_t*>(start + displacement);
  }
};

void load_config(const uint8_t* from) {
  std::memcpy(&config, from, sizeof config);
  insist(config.palette == 1 && config.start_row == 0, "a bad palette");
  for (uint8_t byte : config.reserved) insist(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    insist(
        config.rows[tile] <= (tile < 8 ? 16 : 0) && config.row_bytes[tile] <= (tile < 8 ? 64 : 0),
        "a tile is too large");
  }
  std::memset(tiles, 0, sizeof tiles);
}

void multiply(int c, int a, int b, bool a_signed, bool b_signed) {
  insist(b < 8 && c != a && c != b && a != b, "a product needs three distinct tiles");
  insist(config.rows[c] == config.rows[a] && config.row_bytes[c] == config.row_bytes[b] &&
             config.row_bytes[a] == 4 * config.rows[b],
         "the tiles of a product do not fit");
  for (int m = 0; m < config.rows[c]; ++m) {
    for (int n = 0; n < config.row_bytes[c] / 4; ++n) {
      uint32_t sum;
      std::memcpy(&sum, &tiles[c][m][4 * n], 4);
      for (int k = 0; k < config.row_bytes[a]; ++k) {
        const uint8_t x = tiles[a][m][k], w = tiles[b][k / 4][4 * n + k % 4];
        sum += (a_signed ? int8_t(x) : x) * (b_signed ? int8_t(w) : w);
      }
      std::memcpy(&tiles[c][m][4 * n], &sum, 4);
    }
  }
}

void execute(const Instruction& in) {
  if (in.opcode == 0x49 && in.prefix == in.kNone) {
    if (in.in_memory) return load_config(in.address + in.index);
    config = {};  // tilerelease
    return;
  }
  insist(config.palette == 1 && config.rows[in.reg] > 0, "this thread has not configured the tile");
  if (in.opcode == 0x49 && in.prefix == in.kF2) {
    std::memset(tiles[in.reg], 0, sizeof *tiles);
  } else if (in.opcode == 0x4b) {
    for (int row = 0; row < config.rows[in.reg]; ++row) {
      uint8_t *memory = in.address + row * in.index, *tile = tiles[in.reg][row];
      const bool storing = in.prefix == in.kF3;
      std::memcpy(storing ? memory : tile, storing ? tile : memory, config.row_bytes[in.reg]);
    }
  } else {
    insist(in.opcode == 0x5e, "an unknown instruction");
    multiply(in.reg, in.rm, in.vvvv, in.prefix == in.kF2 || in.prefix == in.kF3,
             in.prefix == in.kF2 || in.prefix == in.k66);
  }
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction instruction(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
  execute(instruction);
  registers[REG_RIP] += instruction.length;
}

[[maybe_unused]] const int installed = [] {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr);
}();

}  // namespace
