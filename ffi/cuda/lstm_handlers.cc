// The signatures of the CUDA LSTM targets. jaxlstm/_lstm/cuda.py is the other side.
#include "cuda/devices.h"
#include "cuda/kernels/lstm.h"
#include "cuda/stream.h"
#include "xla/buffers.h"
#include "xla/lstm_cell.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// Reads the arguments that every target starts with: flags, recurrent_kernel, reverse and any
// peepholes.
class Reader : public BufferReader {
 public:
  Reader(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes)
      : BufferReader(args, results) {
    const bool time_major = Attribute<bool>(attributes, "time_major");
    const auto flags = SizesOf(0, "flags", 3);
    models_ = flags[0], outer_ = flags[1], inner_ = flags[2];
    common.steps = time_major ? outer_ : inner_;
    common.sizes = {models_, time_major ? inner_ : outer_, SizesOf(1, "recurrent_kernel", 3)[1],
                    TypeOf(1, "recurrent_kernel")};
    common.time_major = time_major;
    common.cell = ReadCell(attributes);
    common.tf32 = Attribute<bool>(attributes, "tf32");
    if (common.steps == 0) throw std::invalid_argument("T must not be 0");
    const int64_t units = common.sizes.units;
    type = ToXla(common.sizes.type);
    common.flags = Argument("flags", ffi::U8, {models_, outer_, inner_}).Slice<uint8_t>(0);
    common.recurrent_kernel =
        Argument("recurrent_kernel", type, {models_, units, kGates * units}).data;
    common.reverse = Argument("reverse", ffi::PRED, {models_}).Slice<bool>(0);
    if (common.cell.peepholes) {
      common.peephole = Argument("peephole", type, {models_, kPeepholes * units}).data;
    }
  }

  using Next = decltype(&BufferReader::Argument);

  // [M, S, gates * H]
  template <class T = void>
  T* Sequence(Next next, const char* name, ffi::DataType element, int gates = 1) {
    const int64_t width = gates * common.sizes.units;
    return (this->*next)(name, element, {models_, outer_, inner_, width}).template Slice<T>(0);
  }

  // [M, B, H]
  template <class T = void>
  T* State(Next next, const char* name, ffi::DataType element) {
    const cuda::Sizes& s = common.sizes;
    return (this->*next)(name, element, {models_, s.batch, s.units}).template Slice<T>(0);
  }

  // The last result. XLA allocates it, since a handler that may be captured in a graph cannot.
  void ReadWorkspace(cuda::Pass pass) {
    const cuda::Sizes& s = common.sizes;
    const int64_t bytes = cuda::Workspace(s.units, s.type, pass).Bytes(s.models, s.batch);
    common.workspace = Result("workspace", ffi::U8, {bytes}).data;
    Finish();
  }

  cuda::Recurrence common{};
  ffi::DataType type;

 private:
  int64_t models_, outer_, inner_;
};

// ..., projected, c, h -> y, c, h[, residuals], workspace
template <bool kSave>
cuda::ForwardArrays ReadForward(Reader& r) {
  cuda::ForwardArrays a{};
  a.projected = r.Sequence<float>(kArgument, "projected", ffi::F32, kGates);
  a.c = r.State<float>(kArgument, "c", ffi::F32);
  a.h = r.State(kArgument, "h", r.type);
  a.y = r.Sequence(kResult, "y", r.type);
  a.final_c = r.State<float>(kResult, "final c", ffi::F32);
  a.final_h = r.State(kResult, "final h", r.type);
  if (kSave) {
    a.saved.gates = r.Sequence<float>(kResult, "saved gates", ffi::F32, kGates);
    a.saved.c = r.Sequence<float>(kResult, "saved c", ffi::F32);
  }
  r.ReadWorkspace(cuda::Pass::kForward);
  return a;
}

// ..., saved gates, saved c, dy, dc, dh -> dz, dc, dh, workspace
cuda::BackwardArrays ReadBackward(Reader& r) {
  cuda::BackwardArrays a{};
  a.gates = r.Sequence<float>(kArgument, "saved gates", ffi::F32, kGates);
  a.old_c = r.Sequence<float>(kArgument, "saved c", ffi::F32);
  a.dy = r.Sequence(kArgument, "dy", r.type);
  a.final_dc = r.State<float>(kArgument, "final dc", ffi::F32);
  a.final_dh = r.State(kArgument, "final dh", r.type);
  a.dz = r.Sequence(kResult, "dz", r.type, kGates);
  a.dc = r.State<float>(kResult, "dc", ffi::F32);
  a.dh = r.State(kResult, "dh", r.type);
  r.ReadWorkspace(cuda::Pass::kBackward);
  return a;
}

// The attribute `kernel` is an index in kKernelNames to force one, or -1.
template <auto kRead, bool kMayCooperate>
ffi::Error Run(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    Reader reader(args, results, attributes);
    const auto kernel = Attribute<int32_t>(attributes, "kernel");
    const auto arrays = kRead(reader);
    const cuda::Sizes& sizes = reader.common.sizes;
    if (sizes.models == 0 || sizes.batch == 0) return;
    cuda::Device device = cuda::CurrentDevice();
    device.cooperative = device.cooperative && kMayCooperate;
    const auto plan = cuda::Choose(sizes, device, cuda::KernelAt(kernel));
    if (!plan) throw std::invalid_argument("the forced kernel does not fit this card");
    cuda::Launch(stream, device, *plan, reader.common, arrays);
  });
}

// A cooperative launch has not been tried under graph capture. So each pass has one handler that
// XLA may capture and that never makes such a launch, and one that it may not capture.
template <auto kRead, bool kMayCooperate>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = [] {
    auto binding =
        ffi::Ffi::Bind().Ctx<cuda::StreamContext>().RemainingArgs().RemainingRets().Attrs();
    constexpr auto kRun = Run<kRead, kMayCooperate>;
    return (kMayCooperate ? binding.To(kRun)
                          : binding.To(kRun, {ffi::Traits::kCmdBufferCompatible}))
        .release();
  }();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> LstmTargets() {
  return {{"jaxlstm_cuda_lstm_inference", Handler<ReadForward<false>, false>},
          {"jaxlstm_cuda_lstm_forward", Handler<ReadForward<true>, false>},
          {"jaxlstm_cuda_lstm_backward", Handler<ReadBackward, false>},
          {"jaxlstm_cuda_lstm_inference_cooperative", Handler<ReadForward<false>, true>},
          {"jaxlstm_cuda_lstm_forward_cooperative", Handler<ReadForward<true>, true>},
          {"jaxlstm_cuda_lstm_backward_cooperative", Handler<ReadBackward, true>}};
}

}  // namespace jaxlstm
