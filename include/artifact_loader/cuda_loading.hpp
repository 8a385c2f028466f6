// Loads verified bytes through the CUDA driver, for hosts that have no loader of their own.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "artifact_loader/blobs.hpp"
#include "artifact_loader/cuda.hpp"

namespace artifact_loader {

// Gives a kernel's CUfunction in the current context. Its code stays loaded until the process ends.
class CudaLoader {
 public:
  explicit CudaLoader(std::string blob_folder) : folder_(std::move(blob_folder)) {}

  void* operator()(const Table::Kernel& kernel) {
    const auto check = [&](CUresult result) { driver_.check(result, "load ", kernel.symbol); };
    const std::lock_guard lock(mutex_);
    const RelaxedCapture relaxed(driver_);
    auto found = libraries_.find(kernel.sha256);
    if (found == libraries_.end()) {
      const std::string image = read_blob(folder_, kernel);  // PTX needs the NUL that ends it.
      CUlibrary loaded = nullptr;
      check(load_library_(&loaded, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
      found = libraries_.emplace(kernel.sha256, Library{loaded, EarlyReleases(image)}).first;
    }
    const auto& [library, releases] = found->second;
    CUkernel handle;
    CUfunction function;
    check(find_kernel_(&handle, library, kernel.symbol));
    check(find_function_(&function, handle));
    check(load_function_(function));
    Cuda::get().note_code(function, releases, kernel.symbol);
    return function;
  }

 private:
  struct Library {
    CUlibrary handle;  // It serves every context.
    EarlyReleases releases;
  };

#define ARTIFACT_LOADER_FUNCTION(member, name, version) \
  PFN_##name##_v##version member =                      \
      reinterpret_cast<PFN_##name##_v##version>(driver_.find(#name, version))

  CudaDriver driver_;
  ARTIFACT_LOADER_FUNCTION(load_library_, cuLibraryLoadData, 12000);
  ARTIFACT_LOADER_FUNCTION(find_kernel_, cuLibraryGetKernel, 12000);
  ARTIFACT_LOADER_FUNCTION(find_function_, cuKernelGetFunction, 12000);
  ARTIFACT_LOADER_FUNCTION(load_function_, cuFuncLoad, 12040);

#undef ARTIFACT_LOADER_FUNCTION

  const std::string folder_;
  std::mutex mutex_;
  std::map<std::string, Library> libraries_;
};

}  // namespace artifact_loader
