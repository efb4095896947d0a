/* A libcuda.so.1 that runs nothing and remembers the last launch. Only what Triton calls is here. */
#include <stdint.h>
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
} LaunchConfig;

int64_t launches, parameters_to_keep;
uint64_t last_parameters[64];
LaunchConfig last_config;

static int handle(void **out) { return *out = &launches, 0; }

int cuCtxGetCurrent(void **context) { return handle(context); }
int cuModuleLoadData(void **module, const void *image) { return handle(module); }
int cuModuleUnload(void *module) { return 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return handle(function); }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 49152, 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 1024, 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { return *value = pointer, 0; }

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **parameters, void **extra) {
  ++launches;
  last_config = *config;
  for (int i = 0; i < parameters_to_keep; ++i) memcpy(&last_parameters[i], parameters[i], 8);
  return 0;
}
