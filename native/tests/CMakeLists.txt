add_library(harness STATIC harness.cpp test_attention.cpp test_matmul.cpp test_ops.cpp
            test_rows.cpp test_sparse.cpp)
target_link_libraries(harness PUBLIC core)

# Apart, since it needs only the scalar kernels.
add_executable(thread_tests threads.cpp)
add_executable(kernel_tests kernels.cpp ${KT_KERNEL_OBJECTS})
target_link_libraries(thread_tests PRIVATE harness)
target_link_libraries(kernel_tests PRIVATE harness)

target_precompile_headers(harness REUSE_FROM core)

if(KT_SANITIZE)
  # Small files that a run spends its time in.
  set_source_files_properties(../kernels/scalar/kernels.cpp harness.cpp test_matmul.cpp
                              TARGET_DIRECTORY core harness
                              PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endif()

if("amx" IN_LIST KT_VARIANTS)
  add_library(emulated OBJECT ../kernels/avxvnni/kernels.cpp ../kernels/avx512/kernels.cpp
              ../kernels/amx/kernels.cpp emulation/tiles.cpp)
  target_include_directories(emulated PRIVATE emulation)
  target_compile_options(emulated PRIVATE -Og -DKT_COMPACT -Wno-psabi)
  set_source_files_properties(emulation/tiles.cpp PROPERTIES COMPILE_OPTIONS -O2)
  set_source_files_properties(../kernels/avxvnni/kernels.cpp ../kernels/avx512/kernels.cpp
                              ../kernels/amx/kernels.cpp PROPERTIES COMPILE_OPTIONS "${KT_FLAGS_avx2}")
  target_compile_definitions(emulated PRIVATE kAvxVnniKernels=kEmulatedAvxVnniKernels
                             kAvx512Kernels=kEmulatedAvx512Kernels kAmxKernels=kEmulatedAmxKernels)
  target_link_libraries(kernel_tests PRIVATE emulated)
endif()
