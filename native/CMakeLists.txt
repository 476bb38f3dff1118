cmake_minimum_required(VERSION 3.22)
project(ktrt_native LANGUAGES CXX)

option(KT_TESTS "Build the native tests instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
# No contraction: a result must not depend on which loop the compiler happened to fuse.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
find_package(Threads REQUIRED)

# Only these files get an instruction set's flags, so the rest runs on any CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(KT_VARIANTS avx2 avxvnni avx512 amx)
  set(KT_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(KT_FLAGS_avxvnni ${KT_FLAGS_avx2} -mavxvnni)
  # GCC 12 warns about the undefined operands in its own AVX-512 headers.
  set(KT_FLAGS_avx512 ${KT_FLAGS_avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(KT_FLAGS_amx ${KT_FLAGS_avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(KT_VARIANTS neon)
  set(KT_FLAGS_neon -march=armv8.2-a+dotprod)
endif()

foreach(variant IN LISTS KT_VARIANTS)
  add_library(kernels_${variant} OBJECT kernels/${variant}/kernels.cpp)
  target_compile_options(kernels_${variant} PRIVATE ${KT_FLAGS_${variant}})
  list(APPEND KT_KERNEL_OBJECTS $<TARGET_OBJECTS:kernels_${variant}>)
endforeach()

file(GLOB KT_SOURCES CONFIGURE_DEPENDS kernels/scalar/*.cpp ops/*.cpp quantize/*.cpp runtime/*.cpp)
add_library(core STATIC ${KT_SOURCES} ${KT_KERNEL_OBJECTS})
target_link_libraries(core PUBLIC Threads::Threads)

if(KT_TESTS)
  add_subdirectory(tests)
else()
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native DESTINATION ktrt)
endif()
