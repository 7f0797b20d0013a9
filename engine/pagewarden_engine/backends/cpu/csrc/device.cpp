#include "device.h"

namespace pagewarden {
namespace {

constexpr Index kMaxThreads = 1024;

int checked_threads(Index count) {
  require(count >= 1 && count <= kMaxThreads, "threads must be from 1 to 1024");
  return static_cast<int>(count);
}

const FloatProducts& products_for_bfloat16(const InstructionSet& set, bool rounded) {
  require(!rounded || set.bfloat16_products, "this instruction set has no bfloat16 products");
  return rounded ? *set.bfloat16_products : set.kernels->products;
}

}  // namespace

Device::Device(Index thread_count, const InstructionSet& set, bool bfloat16_rows)
    : kernels(*set.kernels),
      integer_products(*set.integer_products),
      bfloat16_products(products_for_bfloat16(set, bfloat16_rows)),
      threads(checked_threads(thread_count)) {}

}  // namespace pagewarden
