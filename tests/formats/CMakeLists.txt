# The readers are compiled in, so that they run under the sanitizers without LibTorch.
set(formats "${PROJECT_SOURCE_DIR}/runtime/checkpoint/formats")
allstep_gtest(formats_test LABELS native
  SOURCES formats_test.cpp ${formats}/manifest.cpp
          ${formats}/safetensors_header.cpp
  LIBRARIES allstep::collectives nlohmann_json::nlohmann_json Deflate::deflate)
