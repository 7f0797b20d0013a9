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
  ${csrc}/delta_rule.cpp
  ${csrc}/device.cpp
  ${csrc}/instruction_sets.cpp
  ${csrc}/low_rank.cpp
  ${csrc}/matrix.cpp
  ${csrc}/memory.cpp
  ${csrc}/mixture.cpp
  ${csrc}/packing.cpp
  ${csrc}/pool.cpp
  ${csrc}/rows.cpp
  ${csrc}/sampling.cpp
  ${csrc}/step.cpp
  ${csrc}/thread_pool.cpp
  ${csrc}/python/matrices.cpp
  ${csrc}/python/module.cpp
  ${csrc}/python/rows.cpp
  ${csrc}/python/sampling.cpp
  ${csrc}/python/steps.cpp
)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles kernels/<source>.cpp over kernels/simd_<simd>.h as <name>, with the flags that follow.
function(add_kernels name source simd)
  add_library(${name} OBJECT ${csrc}/kernels/${source}.cpp)
  target_compile_definitions(${name} PRIVATE SIMD_HEADER="simd_${simd}.h" TABLE=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_kernels(portable_kernels kernels portable)
add_kernels(portable_products integer portable)

# The compiler knows the target; CMAKE_SYSTEM_PROCESSOR may name the host.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mfma -mf16c)
  add_kernels(avx2_kernels kernels avx2 ${avx2})
  add_kernels(avx2_products integer avx2 ${avx2})
  add_kernels(avx512_kernels kernels avx512 ${avx512})
  add_kernels(avx512_products integer avx512 ${avx512})
  add_kernels(avx512_vnni_products integer avx512 ${avx512} -mavx512vnni)
  add_kernels(avx512_bfloat16_products bfloat16 avx512 ${avx512} -mavx512bf16)
  target_compile_definitions(_kernels PRIVATE HAS_X86_KERNELS)
  check_cxx_compiler_flag("-mavxvnni" KNOWS_NEWER_X86)
  if(KNOWS_NEWER_X86)
    add_kernels(avx2_vnni_products integer avx2 ${avx2} -mavxvnni)
    add_kernels(avx512_amx_products integer avx512 ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
    target_compile_definitions(_kernels PRIVATE HAS_NEWER_X86_KERNELS)
  endif()
endif()
check_cxx_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)
if(TARGET_IS_AARCH64)
  add_kernels(neon_kernels kernels neon)
  add_kernels(neon_products integer neon)
  add_kernels(neon_dot_products integer neon -march=armv8.2-a+dotprod)
  target_compile_definitions(_kernels PRIVATE HAS_NEON_KERNELS)
endif()

install(TARGETS _kernels LIBRARY DESTINATION ${package})
