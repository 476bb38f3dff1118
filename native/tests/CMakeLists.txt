add_library(harness STATIC harness.cpp test_attention.cpp test_matmul.cpp test_ops.cpp
            test_rows.cpp test_sparse.cpp)
target_link_libraries(harness PUBLIC core)

if(KT_SANITIZE)
  # The sanitizers cannot see into a masked load, so the emulated variants replace the real ones.
  list(FILTER KT_KERNEL_OBJECTS EXCLUDE REGEX "avxvnni|avx512|amx")
endif()
add_executable(thread_tests threads.cpp ${KT_KERNEL_OBJECTS})
add_executable(kernel_tests kernels.cpp ${KT_KERNEL_OBJECTS})
target_link_libraries(thread_tests PRIVATE harness)
target_link_libraries(kernel_tests PRIVATE harness)

target_precompile_headers(harness REUSE_FROM core)

if(NOT KT_MODULE)
  # Small files that a run spends its time in.
  set_source_files_properties(../kernels/scalar/kernels.cpp harness.cpp test_matmul.cpp
                              TARGET_DIRECTORY core harness
                              PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endif()

if(CMAKE_CROSSCOMPILING)
  target_compile_options(kernels_neon PRIVATE -O3)  # As in a release. The rest is not Arm's own.
endif()

if("amx" IN_LIST KT_VARIANTS)
  target_sources(kernel_tests PRIVATE emulation/tiles.cpp)
  set_source_files_properties(emulation/tiles.cpp PROPERTIES COMPILE_OPTIONS -O2
                              SKIP_PRECOMPILE_HEADERS ON)
endif()

if("amx" IN_LIST KT_VARIANTS AND KT_SANITIZE)
  add_library(emulated OBJECT ../kernels/avxvnni/kernels.cpp ../kernels/avx512/kernels.cpp
              ../kernels/amx/kernels.cpp)
  target_include_directories(emulated PRIVATE emulation)
  target_compile_options(emulated PRIVATE ${KT_FLAGS_avx2} -Wno-psabi)
  target_link_libraries(kernel_tests PRIVATE emulated)
endif()
