// out = alpha * a @ b.T on Hopper. CUTLASS works out the kernel's parameters on the host, so this
// is a host module. The family's [call] has checked shapes, dtypes and alignment.

#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace example {

using fp16 = cutlass::half_t;
using bf16 = cutlass::bfloat16_t;
using Element = COLUMN_DTYPE;
constexpr int kAlignment = 16 / sizeof(Element);

using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
using Rows = cutlass::layout::RowMajor;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Hopper, TensorCores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, void, Rows, kAlignment, Element, Rows, kAlignment,
    cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Hopper, TensorCores, Element, Rows, kAlignment, Element, cutlass::layout::ColumnMajor,
    kAlignment, float, Tile, Cluster, Stages,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>>;

void require(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) {
    TVM_FFI_THROW(RuntimeError) << "CUTLASS: " << cutlassGetStatusString(status);
  }
}

void gemm(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView out, float alpha,
          int sm_count) {
  const auto data = [](tvm::ffi::TensorView one) { return static_cast<Element*>(one.data_ptr()); };
  const auto strides = [](tvm::ffi::TensorView one) {
    return cute::make_stride(one.stride(0), cute::_1{}, int64_t{0});
  };
  const DLDevice device = a.device();
  const Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                  cute::make_shape(int(a.size(0)), int(b.size(0)), int(a.size(1))),
                                  {data(a), strides(a), data(b), strides(b)},
                                  {{alpha, 0.0f}, nullptr, strides(out), data(out), strides(out)},
                                  {device.device_id, sm_count}};
  const auto stream = TVMFFIEnvGetStream(device.device_type, device.device_id);
  require(Gemm::can_implement(arguments));
  // This schedule needs no workspace.
  require(Gemm().run(arguments, nullptr, static_cast<cudaStream_t>(stream)));
}

}  // namespace example

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm, example::gemm);
