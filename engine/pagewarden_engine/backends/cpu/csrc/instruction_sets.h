#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace pagewarden {

// Before a "+" is the width of the vectors, and after it the instruction for integer products.
struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const IntegerProducts* integer_products;
  const FloatProducts* bfloat16_products = nullptr;
};

// What the processor and the operating system can run, best first.
std::vector<InstructionSet> supported_instruction_sets();

InstructionSet find_instruction_set(std::string_view name);

}  // namespace pagewarden
