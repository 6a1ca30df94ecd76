// C entry points around a stock CUTLASS kernel: out = column_scale * (x weight^T) + bias + residual.
// A function that can fail returns null, or the cause. The caller makes the device's context current.
#pragma once

// Without these, CUTLASS leaves out the waits that PDL needs. sm_120a and sm_121a share Hopper's kernel class, but
// under Hopper's macro that class calls a method that their tile scheduler lacks.
#if __CUDA_ARCH__ == 900
#define CUTLASS_ENABLE_GDC_FOR_SM90
#else
#define CUTLASS_ENABLE_GDC_FOR_SM100
#endif

#include "tensor_map.cuh"  // first: it changes how the others encode tensor maps

#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace mirgemm {

// Mirrors Problem in arguments.py. Strides are between rows, in elements.
struct Problem {
  void const *x, *x_scales, *weight, *weight_scales;
  float const *column_scale, *bias;
  void const* residual;
  void* out;
  int64_t x_stride, weight_stride, residual_stride, out_stride;
  int tokens, out_features, in_features;
  int swizzle, device, sm_count, dependent;
};

// Mirrors Resources in arguments.py.
struct Resources {
  int threads, shared_bytes, stages;
};

using ScaleBiasResidual =
    cutlass::epilogue::fusion::PerColLinCombPerColBiasEltAct<cutlass::epilogue::thread::Identity, cutlass::bfloat16_t,
                                                             float, float, cutlass::bfloat16_t, float>;

// nvcc 13.5 writes a launch stub that does not compile when it must spell out the type of sm_120a's parameters.
template <class Emitted>
struct ShortlyNamed : Emitted {
  struct Params : Emitted::Params {};
};

template <class Emitted, bool kBlockScaled>
struct StockGemm {
  using Kernel = ShortlyNamed<Emitted>;
  using Mainloop = typename Kernel::CollectiveMainloop;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static typename Kernel::Arguments arguments(Problem const& p) {
    auto rows = [](int64_t stride) { return cute::make_stride(stride, cute::_1{}, int64_t{0}); };
    auto point = [](auto& pointer, auto* address) { pointer = static_cast<cute::decay_t<decltype(pointer)>>(address); };
    typename Kernel::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {p.tokens, p.out_features, p.in_features, 1};
    point(args.mainloop.ptr_A, p.x);
    point(args.mainloop.ptr_B, p.weight);
    args.mainloop.dA = rows(p.x_stride);
    args.mainloop.dB = rows(p.weight_stride);
    // With beta = 0 the source is never read, but its tensor map still needs an address.
    point(args.epilogue.ptr_C, p.residual ? p.residual : p.out);
    point(args.epilogue.ptr_D, p.out);
    args.epilogue.dC = rows(p.residual ? p.residual_stride : p.out_stride);
    args.epilogue.dD = rows(p.out_stride);
    args.epilogue.thread.alpha = 1.0f;  // where there is no column_scale
    args.epilogue.thread.alpha_ptr = p.column_scale;
    args.epilogue.thread.bias_ptr = p.bias;
    args.epilogue.thread.beta = p.residual ? 1.0f : 0.0f;
    if constexpr (kBlockScaled) {
      point(args.mainloop.ptr_SFA, p.x_scales);
      point(args.mainloop.ptr_SFB, p.weight_scales);
      args.mainloop.layout_SFA = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(args.problem_shape);
      args.mainloop.layout_SFB = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(args.problem_shape);
    }
    args.hw_info.device_id = p.device;
    args.hw_info.sm_count = p.sm_count;
    args.scheduler.max_swizzle_size = p.swizzle;
    return args;
  }

  static char const* check(Problem const& p) {
    auto args = arguments(p);
    if (!Kernel::can_implement(args)) return "CUTLASS cannot implement this shape with these strides";
    return Kernel::get_workspace_size(args) ? "the kernel would need a workspace" : nullptr;
  }

  // Loads the kernel onto the device, which must not wait until a graph is being captured.
  static char const* prepare() {
    cudaError_t error = cudaFuncSetAttribute(cutlass::device_kernel<Kernel>,
                                             cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize);
    return error ? cudaGetErrorString(error) : nullptr;
  }

  static char const* launch(Problem const& p, cudaStream_t stream) {
    if (char const* refusal = check(p)) return refusal;
    typename Kernel::Params params{Kernel::to_underlying_arguments(arguments(p), nullptr)};
    cutlass::Status status = Adapter::run(params, stream, nullptr, /*launch_with_pdl=*/p.dependent);
    return status == cutlass::Status::kSuccess ? nullptr : "the driver refused the launch";
  }

  static Resources resources() {
    return {Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize, Mainloop::DispatchPolicy::Stages};
  }

  // Where CUTLASS's layouts look for element (row, k) of x, its scale, the weight and its scale.
  static void locate(Problem const& p, int row, int k, int64_t* offsets) {
    auto mainloop = arguments(p).mainloop;
    offsets[0] = cute::make_layout(cute::make_shape(p.tokens, p.in_features, 1), mainloop.dA)(row, k, 0);
    offsets[2] = cute::make_layout(cute::make_shape(p.out_features, p.in_features, 1), mainloop.dB)(row, k, 0);
    if constexpr (kBlockScaled) {
      offsets[1] = mainloop.layout_SFA(row, k, 0);
      offsets[3] = mainloop.layout_SFB(row, k, 0);
    }
  }
};

}  // namespace mirgemm

#define MIRGEMM_EXPORT extern "C" __attribute__((visibility("default")))

#define MIRGEMM_ENTRY_POINTS(Gemm)                                                                         \
  using mirgemm::Problem;                                                                                  \
  MIRGEMM_EXPORT char const* mirgemm_check(Problem const* p) { return Gemm::check(*p); }                   \
  MIRGEMM_EXPORT char const* mirgemm_prepare() { return Gemm::prepare(); }                                 \
  MIRGEMM_EXPORT char const* mirgemm_launch(Problem const* p, cudaStream_t stream) {                       \
    return Gemm::launch(*p, stream);                                                                       \
  }                                                                                                        \
  MIRGEMM_EXPORT void mirgemm_resources(mirgemm::Resources* resources) { *resources = Gemm::resources(); } \
  MIRGEMM_EXPORT void mirgemm_locate(Problem const* p, int row, int k, int64_t* offsets) {                 \
    Gemm::locate(*p, row, k, offsets);                                                                     \
  }
