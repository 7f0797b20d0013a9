// Rows rounded to bfloat16, times weights of that type: two inputs an instruction.
#include "matmul.h"

namespace pagewarden {
namespace {

struct Bfloat16Pairs {
  using Stored = std::uint16_t;
  static constexpr int kWords = 1;

  static Vec widen(const Stored* from, int, int half, Vec) {
    return read<Vec>(from + half * kPanelWidth);
  }
  static Vec multiply_add(Vec inputs, Vec weights, Vec sums) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
  }
  static void pack(const float* x, Index count, float* packed) {
    const __m256bh rounded = _mm512_cvtneps_pbh(load_first(x, count));
    __builtin_memcpy(packed, &rounded, sizeof rounded);
  }
};
static_assert(kLanes == kInputStep);

}  // namespace

constinit const FloatProducts TABLE = {pack_rows<Bfloat16Pairs>, multiply_as<Bfloat16Pairs>};

}  // namespace pagewarden
