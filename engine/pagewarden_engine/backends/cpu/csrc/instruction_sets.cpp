#include "instruction_sets.h"

#include <stdexcept>
#include <string>

#ifdef HAS_X86_KERNELS
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace pagewarden {
namespace {

#ifdef HAS_X86_KERNELS

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

// Linux saves the tile registers only for a process that has asked.
[[maybe_unused]] bool may_use_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// The builtin also checks that the system saves the registers, but older compilers know few names.
void add_x86(std::vector<InstructionSet>& found) {
  const bool f16c = Cpuid(1, 0).ecx >> 29 & 1;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  [[maybe_unused]] const Cpuid features(7, 0), later_features(7, 1);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    const FloatProducts* bfloat16 =
        later_features.eax >> 5 & 1 ? &avx512_bfloat16_products : nullptr;
    if (__builtin_cpu_supports("avx512vnni")) {
#ifdef HAS_NEWER_X86_KERNELS
      if ((features.edx >> 24 & 3) == 3 && may_use_tiles()) {
        found.push_back({"avx512+amx", &avx512_kernels, &avx512_amx_products, bfloat16});
      }
#endif
      found.push_back({"avx512+vnni", &avx512_kernels, &avx512_vnni_products, bfloat16});
    }
    found.push_back({"avx512", &avx512_kernels, &avx512_products, bfloat16});
  }
#ifdef HAS_NEWER_X86_KERNELS
  if (later_features.eax >> 4 & 1)
    found.push_back({"avx2+vnni", &avx2_kernels, &avx2_vnni_products});
#endif
  found.push_back({"avx2", &avx2_kernels, &avx2_products});
}

#endif

#ifdef HAS_NEON_KERNELS

bool has_dot_product() {
#ifdef __linux__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

#endif

}  // namespace

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> found;
#ifdef HAS_X86_KERNELS
  add_x86(found);
#endif
#ifdef HAS_NEON_KERNELS
  if (has_dot_product()) found.push_back({"neon+dot", &neon_kernels, &neon_dot_products});
  found.push_back({"neon", &neon_kernels, &neon_products});  // every 64-bit Arm processor has it
#endif
  found.push_back({"portable", &portable_kernels, &portable_products});
  return found;
}

InstructionSet find_instruction_set(std::string_view name) {
  std::string names;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (name == set.name) return set;
    names.append(names.empty() ? "" : ", ").append(set.name);
  }
  throw std::invalid_argument("the instruction set must be one that this machine runs: " + names);
}

}  // namespace pagewarden
