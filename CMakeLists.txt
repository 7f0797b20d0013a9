cmake_minimum_required(VERSION 3.26)
project(pagewarden LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A compiler free to fuse a multiply with an add could round two paths to one result differently.
add_compile_options(-Wall -Wextra -ffp-contract=off)

set(package pagewarden_engine/backends/cpu)
set(csrc engine/${package}/csrc)

python_add_library(_kernels MODULE USE_SABI 3.11 WITH_SOABI
  ${csrc}/attention.cpp
  ${csrc}/device.cpp
  ${csrc}/matrix.cpp
  ${csrc}/memory.cpp
  ${csrc}/module.cpp
  ${csrc}/routing.cpp
  ${csrc}/sampling.cpp
  ${csrc}/thread_pool.cpp
)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles the one kernel source over kernels/simd_<name>.h, with the flags that follow the name.
function(add_instruction_set name)
  add_library(${name} OBJECT ${csrc}/kernels/kernels.cpp)
  target_compile_definitions(${name} PRIVATE SIMD_HEADER="simd_${name}.h" KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)

# The compiler knows the target; CMAKE_SYSTEM_PROCESSOR may name the host.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mfma -mf16c)
  target_compile_definitions(_kernels PRIVATE HAS_X86_KERNELS)
endif()
check_cxx_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)
if(TARGET_IS_AARCH64)
  add_instruction_set(neon)
  target_compile_definitions(_kernels PRIVATE HAS_NEON_KERNELS)
endif()

install(TARGETS _kernels LIBRARY DESTINATION ${package})
