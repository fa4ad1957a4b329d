# The kernels are compiled in, so that they run under the sanitizers without LibTorch.
set(kernels "${PROJECT_SOURCE_DIR}/runtime/kernels/simd.cpp")
allstep_gtest(simd_test SOURCES simd_test.cpp ${kernels} LIBRARIES Highway::hwy LABELS native)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O1)

if(TARGET allstep_nvrtc)
  allstep_gtest(nvrtc_test SOURCES nvrtc_test.cpp LIBRARIES allstep_nvrtc)
endif()
