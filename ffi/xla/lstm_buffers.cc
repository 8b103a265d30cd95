#include "xla/lstm_buffers.h"

namespace jaxlstm {
namespace {

// Reads the arguments that every target starts with, and then further buffers of their sizes.
class LstmReader : public BufferReader {
 public:
  LstmReader(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes,
             size_t result_rank)
      : BufferReader(args, results, result_rank) {
    const bool time_major = Attribute<bool>(attributes, "time_major");
    const auto x = SizesOf(0, "x", 3);
    outer = x[0];
    inner = x[1];
    shape = {time_major ? outer : inner,
             time_major ? inner : outer,
             x[2],
             SizesOf(2, "recurrent_kernel", 2)[0],
             time_major,
             TypeOf(0, "x"),
             ReadCell(attributes)};
    if (shape.steps == 0 || shape.batch == 0 || shape.inputs == 0 || shape.units == 0) {
      throw std::invalid_argument("T, B, D and H must not be 0");
    }
    type = ToXla(shape.type);
    gates = kGates * shape.units;
    x_ = Argument("x", type, {outer, inner, shape.inputs});
    kernel_ = Argument("kernel", type, {shape.inputs, gates});
    recurrent_kernel_ = Argument("recurrent_kernel", type, {shape.units, gates});
    vectors_ = Argument("vectors", type, {shape.vectors()});
    c_ = Argument("c", ffi::F32, {shape.batch, shape.units});
    h_ = Argument("h", type, {shape.batch, shape.units});
    flags_ = Argument("flags", ffi::U8, {outer, inner});
    reverse_ = Argument("reverse", ffi::PRED, {});
  }

  // `next` is Argument or Result.
  void ReadResiduals(decltype(&BufferReader::Argument) next) {
    saved_gates_ = (this->*next)("saved gates", ffi::F32, {outer, inner, gates});
    saved_c_ = (this->*next)("saved c", ffi::F32, {outer, inner, shape.units});
  }

  LstmInputs Inputs(int64_t i) const {
    return {x_.Slice(i),
            {kernel_.Slice(i), recurrent_kernel_.Slice(i), vectors_.Slice(i)},
            c_.Slice<float>(i),
            h_.Slice(i),
            flags_.Slice<uint8_t>(i),
            reverse_.Slice<bool>(i)};
  }

  LstmResiduals Residuals(int64_t i) const {
    return {saved_gates_.Slice<float>(i), saved_c_.Slice<float>(i)};
  }

  // Calls that add to one gradient have to be one model, with the same weights and gradients.
  void CheckSums(std::initializer_list<const MappedBuffer*> gradients) const {
    std::vector<const MappedBuffer*> model{&kernel_, &recurrent_kernel_, &vectors_};
    model.insert(model.end(), gradients);
    for (const MappedBuffer* gradient : gradients) {
      for (const MappedBuffer* other : model) {
        if (other->IsSharedWherever(*gradient)) continue;
        throw std::invalid_argument(
            "a weight's gradient is summed over an axis that another weight or gradient has");
      }
    }
  }

  LstmShape shape;
  ffi::DataType type;
  int64_t outer, inner;  // T and B, in the order of the layout
  int64_t gates;

 private:
  MappedBuffer x_, kernel_, recurrent_kernel_, vectors_, c_, h_, flags_, reverse_;
  MappedBuffer saved_gates_, saved_c_;
};

}  // namespace

LstmCalls<LstmForward> ReadLstmForward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                       ffi::Dictionary attributes, bool has_residuals) {
  LstmReader r(args, results, attributes, /*result_rank=*/3);
  const LstmShape& s = r.shape;
  const MappedBuffer y = r.Result("y", r.type, {r.outer, r.inner, s.units});
  const MappedBuffer c = r.Result("final c", ffi::F32, {s.batch, s.units});
  const MappedBuffer h = r.Result("final h", r.type, {s.batch, s.units});
  if (has_residuals) r.ReadResiduals(kResult);
  r.Finish();

  LstmCalls<LstmForward> all{s, {}};
  for (int64_t i = 0; i < r.slices(); ++i) {
    all.calls.push_back({r.Inputs(i), y.Slice(i), c.Slice<float>(i), h.Slice(i), r.Residuals(i)});
  }
  return all;
}

LstmCalls<LstmBackward> ReadLstmBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                         ffi::Dictionary attributes, bool has_residuals) {
  LstmReader r(args, results, attributes, /*result_rank=*/2);
  r.shape.wanted = {Attribute<bool>(attributes, "wants_x"),
                    Attribute<bool>(attributes, "wants_kernel"),
                    Attribute<bool>(attributes, "wants_recurrent_kernel"),
                    Attribute<bool>(attributes, "wants_vectors")};
  const LstmShape& s = r.shape;
  if (has_residuals) r.ReadResiduals(kArgument);
  const MappedBuffer y =
      has_residuals ? r.Argument("y", r.type, {r.outer, r.inner, s.units}) : MappedBuffer{};
  const MappedBuffer dy = r.Argument("dy", r.type, {r.outer, r.inner, s.units});
  const MappedBuffer final_dc = r.Argument("final dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer final_dh = r.Argument("final dh", r.type, {s.batch, s.units});
  const MappedBuffer dc = r.Result("dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer dh = r.Result("dh", r.type, {s.batch, s.units});
  MappedBuffer dx, dkernel, drecurrent, dvectors;
  if (s.wanted.x) dx = r.Result("dx", r.type, {r.outer, r.inner, s.inputs});
  if (s.wanted.kernel) dkernel = r.SummedResult("dkernel", ffi::F32, {s.inputs, r.gates});
  if (s.wanted.recurrent_kernel) {
    drecurrent = r.SummedResult("drecurrent_kernel", ffi::F32, {s.units, r.gates});
  }
  if (s.wanted.vectors) dvectors = r.SummedResult("dvectors", ffi::F32, {s.vectors()});
  r.Finish();
  r.CheckSums({&dkernel, &drecurrent, &dvectors});

  LstmCalls<LstmBackward> all{s, {}};
  for (int64_t i = 0; i < r.slices(); ++i) {
    const LstmWeightGradients dw{dkernel.Slice<float>(i), drecurrent.Slice<float>(i),
                                 dvectors.Slice<float>(i)};
    all.calls.push_back({r.Inputs(i), r.Residuals(i), y.Slice(i), dy.Slice(i),
                         final_dc.Slice<float>(i), final_dh.Slice(i), dx.Slice(i), dw,
                         dc.Slice<float>(i), dh.Slice(i)});
  }
  return all;
}

}  // namespace jaxlstm
