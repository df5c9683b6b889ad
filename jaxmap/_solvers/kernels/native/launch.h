// Runs compiled rungs on a CUDA stream. The driver is found at run time, so no toolkit is needed.
#pragma once
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "job.h"

namespace jaxmap {

// `cuda.py` writes this field for field.
struct Launch {
  Index key, blocks, threads, shared_bytes, scratch_bytes;
};

// Each function returns an error message, which is empty on success.
class Driver {
 public:
  std::string load(Index key, const char* image) {
    const std::lock_guard<std::mutex> lock(mutex_);
    void *library = nullptr, *kernel = nullptr, *const none = nullptr;
    std::string error = call("cuLibraryLoadData", &library, image, none, none, 0u, none, none, 0u);
    if (error.empty()) error = call("cuLibraryGetKernel", &kernel, library, "run_rung");
    // Unlike a function, a kernel belongs to no one context, and so serves every card.
    if (error.empty()) kernels_[key] = kernel;
    return error;
  }

  std::string run(void* stream, const Launch& launch, Job job, void* scratch) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = kernels_.find(launch.key);
    if (found == kernels_.end()) return "this program was compiled by another process";
    Index bytes = launch.scratch_bytes;
    void* arguments[] = {&job, &scratch, &bytes};
    return call("cuLaunchKernel", found->second, unsigned(launch.blocks), 1u, 1u,
                unsigned(launch.threads), 1u, 1u, unsigned(launch.shared_bytes), stream,
                static_cast<void**>(arguments), static_cast<void**>(nullptr));
  }

 private:
  template <class... Arguments>
  static std::string call(const std::string& name, Arguments... arguments) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    void* const function = library ? dlsym(library, name.c_str()) : nullptr;
    if (!function) return "libcuda.so.1 does not offer " + name;
    const int code = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
    return code ? name + " gave error " + std::to_string(code) : "";
  }

  std::mutex mutex_;
  std::map<Index, void*> kernels_;
};

}  // namespace jaxmap
