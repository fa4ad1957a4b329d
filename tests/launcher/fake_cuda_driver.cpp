// As much of libcuda.so.1 as the launcher needs to count three GPUs.

#include <cstdio>
#include <cstdlib>
#include <string>

extern "C" {

int cuInit(unsigned /*flags*/) {
  const char* error = std::getenv("FAKE_CUDA_ERROR");
  return error != nullptr ? std::stoi(error) : 0;
}

int cuDeviceGetCount(int* count) {
  *count = 3;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return index < 3 ? 0 : 101;  // CUDA_ERROR_INVALID_DEVICE
}

int cuDeviceGetPCIBusId(char* text, int size, int device) {
  return std::snprintf(text, size, "FFFF:A%d:00.0", device) > 0 ? 0 : 1;
}

int cuDeviceGetName(char* text, int size, int /*device*/) {
  return std::snprintf(text, size, "Pretend GPU") > 0 ? 0 : 1;
}
}
