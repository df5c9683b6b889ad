// Stands in for libcuda.so.1. An "image" is the path of a library built from `kernel.cc`.
#include <dlfcn.h>

extern "C" int cuLibraryLoadData(void** library, const char* image, void*, void*, unsigned, void*,
                                 void*, unsigned) {
  return !(*library = dlopen(image, RTLD_NOW));
}

extern "C" int cuLibraryGetKernel(void** kernel, void* library, const char* name) {
  return !dlsym(library, name) || !(*kernel = dlsym(library, "emulate"));
}

extern "C" int cuLaunchKernel(void* kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                              unsigned, unsigned, unsigned shared_bytes, void*, void** arguments,
                              void**) {
  using Emulate = int(unsigned, unsigned, unsigned, void**);
  return reinterpret_cast<Emulate*>(kernel)(blocks, threads, shared_bytes, arguments);
}
