add_executable(native_tests main.cpp harness.cpp test_matmul.cpp test_ops.cpp test_rows.cpp)
target_link_libraries(native_tests PRIVATE core)

option(KT_EMULATION "Also run the x86 kernels that this CPU may lack" ON)
if(KT_EMULATION AND "amx" IN_LIST KT_VARIANTS)
  add_library(emulated OBJECT ../kernels/avxvnni/kernels.cpp ../kernels/avx512/kernels.cpp
              ../kernels/amx/kernels.cpp emulation/tiles.cpp)
  target_include_directories(emulated PRIVATE emulation)
  target_compile_options(emulated PRIVATE -O1 -Wno-psabi)
  set_source_files_properties(../kernels/avxvnni/kernels.cpp ../kernels/avx512/kernels.cpp
                              ../kernels/amx/kernels.cpp PROPERTIES COMPILE_OPTIONS "${KT_FLAGS_avx2}")
  target_compile_definitions(emulated PRIVATE kAvxVnniKernels=kEmulatedAvxVnniKernels
                             kAvx512Kernels=kEmulatedAvx512Kernels kAmxKernels=kEmulatedAmxKernels)
  target_link_libraries(native_tests PRIVATE emulated)
  target_compile_definitions(native_tests PRIVATE KT_EMULATION)
endif()
