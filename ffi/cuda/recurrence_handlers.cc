// The signatures of every cell's CUDA targets. jaxlstm/_recurrence/cuda.py is the other side.
#include "cuda/devices.h"
#include "cuda/kernels/recurrence.h"
#include "cuda/stream.h"
#include "xla/buffers.h"
#include "xla/cell_options.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// Reads the arguments that every target starts with: flags, recurrent_kernel, reverse and any
// peepholes.
class Reader : public BufferReader {
 public:
  Reader(const CellKind& cell, ffi::RemainingArgs args, ffi::RemainingRets results,
         ffi::Dictionary attributes)
      : BufferReader(args, results), kind(cell) {
    const bool time_major = Attribute<bool>(attributes, "time_major");
    const auto flags = SizesOf(0, "flags", 3);
    models_ = flags[0], outer_ = flags[1], inner_ = flags[2];
    common.steps = time_major ? outer_ : inner_;
    common.sizes = {models_, time_major ? inner_ : outer_, SizesOf(1, "recurrent_kernel", 3)[1],
                    kind.gates, TypeOf(1, "recurrent_kernel")};
    common.time_major = time_major;
    common.options = ReadCellOptions(attributes, kind);
    common.tf32 = Attribute<bool>(attributes, "tf32");
    if (common.steps == 0) throw std::invalid_argument("T must not be 0");
    const int64_t units = common.sizes.units;
    type = ToXla(common.sizes.type);
    common.flags = Argument("flags", ffi::U8, {models_, outer_, inner_}).Slice<uint8_t>(0);
    common.recurrent_kernel =
        Argument("recurrent_kernel", type, {models_, units, kind.gates * units}).data;
    common.reverse = Argument("reverse", ffi::PRED, {models_}).Slice<bool>(0);
    if (common.options.peepholes) {
      common.peephole =
          Argument("peephole", ffi::F32, {models_, kind.peepholes, units}).Slice<float>(0);
    }
  }

  using Next = decltype(&BufferReader::Argument);

  // [M, S, blocks * H]
  template <class T = void>
  T* Sequence(Next next, const char* name, ffi::DataType element, int blocks = 1) {
    const int64_t width = blocks * common.sizes.units;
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
    const int64_t bytes = cuda::Workspace(s.units, s.gates, s.type, pass).Bytes(s.models, s.batch);
    common.workspace = Result("workspace", ffi::U8, {bytes}).data;
    Finish();
  }

  const CellKind& kind;
  cuda::Recurrence common{};
  ffi::DataType type;

 private:
  int64_t models_, outer_, inner_;
};

// ...[, separate_bias], from_x, c, h -> y, c, h[, residuals], workspace
template <bool kSave>
cuda::ForwardArrays ReadForward(Reader& r) {
  cuda::ForwardArrays a{};
  if (r.kind.separate_gates > 0) {
    const cuda::Sizes& s = r.common.sizes;
    const int64_t width = r.kind.separate_gates * s.units;
    a.separate_bias = r.Argument("separate_bias", ffi::F32, {s.models, width}).Slice<float>(0);
  }
  a.from_x = r.Sequence<float>(kArgument, "from_x", ffi::F32, r.kind.gates);
  a.c = r.State<float>(kArgument, "c", ffi::F32);
  a.h = r.State(kArgument, "h", r.type);
  a.y = r.Sequence(kResult, "y", r.type);
  a.final_c = r.State<float>(kResult, "final c", ffi::F32);
  a.final_h = r.State(kResult, "final h", r.type);
  if (kSave) {
    a.saved.gates = r.Sequence<float>(kResult, "saved gates", ffi::F32, r.kind.sums());
    a.saved.c = r.Sequence<float>(kResult, "saved c", ffi::F32);
  }
  r.ReadWorkspace(cuda::Pass::kForward);
  return a;
}

// ..., saved gates, saved c, dy, dc, dh -> dsums, dc, dh, workspace
cuda::BackwardArrays ReadBackward(Reader& r) {
  cuda::BackwardArrays a{};
  a.gates = r.Sequence<float>(kArgument, "saved gates", ffi::F32, r.kind.sums());
  a.old_c = r.Sequence<float>(kArgument, "saved c", ffi::F32);
  a.dy = r.Sequence(kArgument, "dy", r.type);
  a.final_dc = r.State<float>(kArgument, "final dc", ffi::F32);
  a.final_dh = r.State(kArgument, "final dh", r.type);
  a.dsums = r.Sequence(kResult, "dsums", r.type, r.kind.sums());
  a.dc = r.State<float>(kResult, "dc", ffi::F32);
  a.dh = r.State(kResult, "dh", r.type);
  r.ReadWorkspace(cuda::Pass::kBackward);
  return a;
}

// The attribute `kernel` is an index in kKernelNames to force one, or -1.
template <template <class> class Cell, auto kRead, bool kMayCooperate>
ffi::Error Run(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    Reader reader(kKindOf<Cell>, args, results, attributes);
    const auto kernel = Attribute<int32_t>(attributes, "kernel");
    const auto arrays = kRead(reader);
    const cuda::Sizes& sizes = reader.common.sizes;
    if (sizes.models == 0 || sizes.batch == 0) return;
    cuda::Device device = cuda::CurrentDevice();
    device.cooperative = device.cooperative && kMayCooperate;
    const auto plan = cuda::Choose(sizes, device, cuda::KernelAt(kernel));
    if (!plan) throw std::invalid_argument("the forced kernel does not fit this card");
    cuda::Engine<Cell>::Launch(stream, device, *plan, reader.common, arrays);
  });
}

// A cooperative launch has not been tried under graph capture. So each pass has one handler that
// XLA may capture and that never makes such a launch, and one that it may not capture.
template <template <class> class Cell, auto kRead, bool kMayCooperate>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = [] {
    auto binding =
        ffi::Ffi::Bind().Ctx<cuda::StreamContext>().RemainingArgs().RemainingRets().Attrs();
    constexpr auto kRun = Run<Cell, kRead, kMayCooperate>;
    return (kMayCooperate ? binding.To(kRun)
                          : binding.To(kRun, {ffi::Traits::kCmdBufferCompatible}))
        .release();
  }();
  return handler->Call(frame);
}

template <template <class> class Cell, bool kMayCooperate>
void AddTargets(std::vector<Target>& targets) {
  const auto name = [](const char* pass) {
    const char* const launch = kMayCooperate ? "_cooperative" : "";
    return std::string("jaxlstm_cuda_") + kKindOf<Cell>.name + "_" + pass + launch;
  };
  targets.push_back({name("inference"), Handler<Cell, ReadForward<false>, kMayCooperate>});
  targets.push_back({name("forward"), Handler<Cell, ReadForward<true>, kMayCooperate>});
  targets.push_back({name("backward"), Handler<Cell, ReadBackward, kMayCooperate>});
}

template <template <class> class... Cells>
std::vector<Target> TargetsOf(CellList<Cells...>) {
  std::vector<Target> targets;
  (AddTargets<Cells, false>(targets), ...);
  (AddTargets<Cells, true>(targets), ...);
  return targets;
}

}  // namespace

std::vector<Target> RecurrenceTargets() { return TargetsOf(AllCells{}); }

}  // namespace jaxlstm
