#include "device.h"

#include <algorithm>
#include <string>

#ifdef HAS_X86_KERNELS
#include <cpuid.h>
#endif

namespace pagewarden {
namespace {

constexpr Index kMaxThreads = 1024;
constexpr Index kNormRowsPerTask = 8;

const Kernels& find_kernels(std::string_view name) {
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
    names.append(names.empty() ? "" : ", ").append(kernels->name);
  }
  throw std::invalid_argument("the instruction set must be one that this machine runs: " + names);
}

int checked_threads(Index count) {
  require(count >= 1 && count <= kMaxThreads, "threads must be from 1 to 1024");
  return static_cast<int>(count);
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef HAS_X86_KERNELS
  // The builtin also checks that the system saves the registers. Older clangs don't know "f16c".
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) found.push_back(&avx512_kernels);
    found.push_back(&avx2_kernels);
  }
#endif
#ifdef HAS_NEON_KERNELS
  found.push_back(&neon_kernels);  // every 64-bit Arm processor has it
#endif
  found.push_back(&portable_kernels);
  return found;
}

Device::Device(Index thread_count, std::string_view instruction_set)
    : kernels(find_kernels(instruction_set)), threads(checked_threads(thread_count)) {}

void add_norm(Device& device, View<float> residual, View<const float> update,
              View<const float> weight, float eps, View<float> out) {
  const Index rows = residual.rows, width = weight.columns;
  require(residual.columns == width, "the residual must be as wide as the norm's weight");
  require(!update.data || update.has_shape(rows, width),
          "the update must have the residual's shape");
  require(out.has_shape(rows, width), "the output must have the residual's shape");
  device.threads.run(divide_up(rows, kNormRowsPerTask), [&](Index task, int) {
    const Index end = std::min(rows, (task + 1) * kNormRowsPerTask);
    for (Index row = task * kNormRowsPerTask; row < end; ++row) {
      device.kernels.add_norm(residual.row(row), update.data ? update.row(row) : nullptr,
                              weight.data, eps, width, out.row(row));
    }
  });
}

void norm_heads(Device& device, View<const float> gains, float eps, View<float> rows) {
  require(gains.rows * gains.columns <= rows.columns, "a row must hold every head that has a gain");
  device.threads.run(rows.rows, [&](Index row, int) {
    for (Index head = 0; head < gains.rows; ++head) {
      float* values = rows.row(row) + head * gains.columns;
      device.kernels.add_norm(values, nullptr, gains.row(head), eps, gains.columns, values);
    }
  });
}

}  // namespace pagewarden
