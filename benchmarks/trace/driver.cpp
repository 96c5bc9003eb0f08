// Autograd asks C++ for the current CUDA device, its stream and its context. With no driver, these give the answers.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kFirstGpu(c10::kCUDA, 0);

struct AlwaysTheFirstGpu final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kFirstGpu; }
  c10::Device exchangeDevice(c10::Device) const override { return kFirstGpu; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kFirstGpu); }
};

struct ReadyContext final : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
};

}  // namespace

extern "C" void pretend_cuda() {
  static AlwaysTheFirstGpu guard;
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  // torch has no setter for its hooks, so ours are constructed over them.
  auto& hooks = const_cast<at::CUDAHooksInterface&>(at::detail::getCUDAHooks());
  new (&hooks) ReadyContext();
}
