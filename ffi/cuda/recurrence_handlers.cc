// The signatures of every cell's CUDA targets. jaxlstm/_recurrence/cuda.py is the other side.
#include "cuda/devices.h"
#include "cuda/recurrent/call.h"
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
    common.time_major = time_major;
    common.options = ReadCellOptions(attributes, kind);
    common.tf32 = Attribute<bool>(attributes, "tf32");
    forced = cuda::KernelAt(Attribute<int32_t>(attributes, "kernel"));
    cuda::Sizes& sizes = common.sizes;
    sizes.models = models_;
    sizes.batch = time_major ? inner_ : outer_;
    sizes.steps = time_major ? outer_ : inner_;
    sizes.units = SizesOf(1, "recurrent_kernel", 3)[1];
    sizes.gates = kind.gates;
    sizes.type = TypeOf(1, "recurrent_kernel");
    sizes.is_exact = sizes.type == Type::kF32 && !common.tf32;
    sizes.may_be_fast = kind.memory_gate >= 0 && !sizes.is_exact;
    if (sizes.steps == 0) throw std::invalid_argument("T must not be 0");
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

  // [M, B, blocks * H]
  template <class T = void>
  T* State(Next next, const char* name, ffi::DataType element, int blocks = 1) {
    const cuda::Sizes& s = common.sizes;
    return (this->*next)(name, element, {models_, s.batch, blocks * s.units}).template Slice<T>(0);
  }

  cuda::StoredTypes stored() const { return {common.sizes.type, kind.memory_gate}; }

  // An array for each sum, and then the old c.
  cuda::Saved Saved(Next next) {
    cuda::Saved saved{};
    for (int i = 0; i < kind.sums(); ++i) {
      saved.gates[i] = Sequence(next, "a saved gate", ToXla(stored().Gate(i)));
    }
    saved.old_c = Sequence(next, "saved c", ToXla(stored().old_c));
    return saved;
  }

  // The last result. XLA allocates it, since a handler that may be captured in a graph cannot.
  void ReadWorkspace(cuda::Pass pass) {
    const cuda::Sizes& s = common.sizes;
    const cuda::Workspace workspace(s.units, s.gates, s.type, s.may_be_fast, pass, forced);
    common.workspace = Result("workspace", ffi::U8, {workspace.Bytes(s.models, s.batch)}).data;
    Finish();
  }

  const CellKind& kind;
  cuda::Recurrence common{};
  ffi::DataType type;
  std::optional<cuda::Kernel> forced;  // from the attribute `kernel`, an index in kKernelNames

 private:
  int64_t models_, outer_, inner_;
};

// ..., bias, from_x, c, h -> y, c, h[, saved arrays], workspace
template <bool kSave>
cuda::ForwardArrays ReadForward(Reader& r) {
  cuda::ForwardArrays a{};
  const cuda::Sizes& s = r.common.sizes;
  a.bias = r.Argument("bias", ffi::F32, {s.models, r.kind.sums() * s.units}).Slice<float>(0);
  a.from_x = r.Sequence(kArgument, "from_x", ToXla(r.stored().from_x), r.kind.gates);
  a.c = r.State<float>(kArgument, "c", ffi::F32);
  a.h = r.State(kArgument, "h", r.type);
  a.y = r.Sequence(kResult, "y", r.type);
  a.final_c = r.State<float>(kResult, "final c", ffi::F32);
  a.final_h = r.State(kResult, "final h", r.type);
  if (kSave) a.saved = r.Saved(kResult);
  r.ReadWorkspace(cuda::Pass::kForward);
  return a;
}

// ..., saved arrays, dy, dc, dh -> d_from_x[, d_from_h], row_dbias, dc, dh, workspace
cuda::BackwardArrays ReadBackward(Reader& r) {
  cuda::BackwardArrays a{};
  a.saved = r.Saved(kArgument);
  a.dy = r.Sequence(kArgument, "dy", r.type);
  a.final_dc = r.State<float>(kArgument, "final dc", ffi::F32);
  a.final_dh = r.State(kArgument, "final dh", r.type);
  a.d_from_x = r.Sequence(kResult, "d_from_x", r.type, r.kind.gates);
  if (r.kind.separate_gates > 0) a.d_from_h = r.Sequence(kResult, "d_from_h", r.type, r.kind.gates);
  a.row_dbias = r.State<float>(kResult, "row_dbias", ffi::F32, r.kind.sums());
  a.dc = r.State<float>(kResult, "dc", ffi::F32);
  a.dh = r.State(kResult, "dh", r.type);
  r.ReadWorkspace(cuda::Pass::kBackward);
  return a;
}

template <template <class> class Cell, auto kRead, bool kMayCooperate>
ffi::Error Run(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    Reader reader(kKindOf<Cell>, args, results, attributes);
    const auto arrays = kRead(reader);
    const cuda::Sizes& sizes = reader.common.sizes;
    if (sizes.models == 0 || sizes.batch == 0) return;
    cuda::Device device = cuda::CurrentDevice();
    device.cooperative = device.cooperative && kMayCooperate;
    const auto plan = cuda::Choose(sizes, device, reader.forced);
    if (!plan) throw std::invalid_argument("the forced kernel does not fit this card");
    if constexpr (JAXLSTM_FAST_KERNELS) {
      if (cuda::IsFast(plan->kernel)) {
        return cuda::LaunchFast<Cell>(stream, device, *plan, reader.common, arrays);
      }
    }
    cuda::LaunchGeneral<Cell>(stream, device, *plan, reader.common, arrays);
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
