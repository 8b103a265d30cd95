#include "xla/recurrence_buffers.h"

namespace jaxlstm {
namespace {

// Which buffers a forward call has.
struct ForwardForm {
  bool quantized = false, float_kernel = false, may_widen = false;
  bool has_flags = true, has_y = true, has_residuals = false;
};

// Reads the arguments that every target starts with, and then further buffers of their sizes.
class Reader : public BufferReader {
 public:
  Reader(int cell, ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes,
         size_t result_rank, ForwardForm form = {})
      : BufferReader(args, results, result_rank) {
    ReadShape(cell, attributes);
    shape.quantized = form.quantized;
    shape.float_kernel = form.float_kernel;
    if (form.may_widen) shape.matrix_type = TypeOf(1, "kernel");
    const RecurrenceShape& s = shape;
    const int gates = s.kind().gates;
    type = ToXla(s.type);
    x_ = Argument("x", type, Sequence(s.inputs));
    kernel_ = Matrix("kernel", s.inputs, gates, s.units, s.HasInt8Kernel());
    recurrent_kernel_ = Matrix("recurrent_kernel", s.outputs, gates, s.units, s.quantized);
    bias_ = Argument("bias", ffi::F32, {s.sums()});
    c_ = Argument("c", ffi::F32, {s.batch, s.units});
    h_ = Argument("h", type, {s.batch, s.outputs});
    if (form.has_flags) flags_ = Argument("flags", ffi::U8, {outer_, inner_});
    reverse_ = Argument("reverse", ffi::PRED, {});
    if (s.options.peepholes) peephole_ = Argument("peephole", ffi::F32, PeepholeShape());
    if (s.projected) projection_ = Matrix("projection", s.units, 1, s.outputs, s.quantized);
    if (!s.quantized) return;
    if (s.HasInt8Kernel()) kernel_scales_ = Argument("kernel_scales", ffi::F32, {s.gates()});
    recurrent_scales_ = Argument("recurrent_kernel_scales", ffi::F32, {s.gates()});
    if (s.projected) projection_scales_ = Argument("projection_scales", ffi::F32, {s.outputs});
  }

  Shape Sequence(int64_t width) const { return {outer_, inner_, width}; }
  Shape PeepholeShape() const { return {shape.peepholes() / shape.units, shape.units}; }

  // `next` is kArgument or kResult.
  void ReadResiduals(decltype(&BufferReader::Argument) next) {
    saved_gates_ = (this->*next)("saved gates", ffi::F32, Sequence(shape.sums()));
    saved_c_ = (this->*next)("saved c", ffi::F32, Sequence(shape.units));
  }

  RecurrenceInputs InputsOf(int64_t i) const {
    const Weights weights{kernel_.Slice(i),
                          recurrent_kernel_.Slice(i),
                          bias_.Slice<float>(i),
                          peephole_.Slice<float>(i),
                          projection_.Slice(i),
                          kernel_scales_.Slice<float>(i),
                          recurrent_scales_.Slice<float>(i),
                          projection_scales_.Slice<float>(i)};
    return {x_.Slice(i),
            weights,
            c_.Slice<float>(i),
            h_.Slice(i),
            flags_.Slice<uint8_t>(i),
            reverse_.Slice<bool>(i)};
  }

  Residuals ResidualsOf(int64_t i) const {
    return {saved_gates_.Slice<float>(i), saved_c_.Slice<float>(i)};
  }

  // Calls that add to one gradient have to be one model, with the same matrices and the same
  // gradients of those.
  void CheckSums(std::vector<const MappedBuffer*> gradients,
                 std::initializer_list<const MappedBuffer*> of_vectors) const {
    std::vector<const MappedBuffer*> model{&kernel_, &recurrent_kernel_, &projection_};
    model.insert(model.end(), gradients.begin(), gradients.end());
    gradients.insert(gradients.end(), of_vectors);
    for (const MappedBuffer* gradient : gradients) {
      for (const MappedBuffer* other : model) {
        if (other->IsSharedWherever(*gradient)) continue;
        throw std::invalid_argument(
            "a weight's gradient is summed over an axis that a matrix or its gradient has");
      }
    }
  }

  RecurrenceShape shape{};
  ffi::DataType type;

 private:
  MappedBuffer Matrix(const char* name, int64_t depth, int64_t groups, int64_t width,
                      bool is_int8) {
    if (is_int8) return Argument(name, ffi::S8, Int8Shape(depth, groups, width));
    return Argument(name, ToXla(shape.MatrixType()), {depth, groups * width});
  }

  void ReadShape(int cell, ffi::Dictionary attributes) {
    const Shape x = SizesOf(0, "x", 3);
    outer_ = x[0];
    inner_ = x[1];
    shape.cell = cell;
    shape.options = ReadCellOptions(attributes, shape.kind());
    shape.type = TypeOf(0, "x");
    shape.time_major = Attribute<bool>(attributes, "time_major");
    shape.projected = Attribute<bool>(attributes, "projected");
    shape.steps = shape.time_major ? outer_ : inner_;
    shape.batch = shape.time_major ? inner_ : outer_;
    shape.inputs = x[2];
    shape.units = SizesOf(4, "c", 2)[1];
    shape.outputs = shape.projected ? SizesOf(5, "h", 2)[1] : shape.units;
    if (std::min({outer_, inner_, shape.inputs, shape.units, shape.outputs}) == 0) {
      throw std::invalid_argument("T, B, D, H and P must not be 0");
    }
  }

  int64_t outer_, inner_;  // T and B, in the order of the layout
  MappedBuffer x_, kernel_, recurrent_kernel_, bias_, c_, h_, flags_, reverse_;
  MappedBuffer peephole_, projection_, saved_gates_, saved_c_;
  MappedBuffer kernel_scales_, recurrent_scales_, projection_scales_;
};

RecurrenceCalls<RecurrenceForward> ReadForm(int cell, ffi::RemainingArgs args,
                                            ffi::RemainingRets results, ffi::Dictionary attributes,
                                            ForwardForm form) {
  Reader r(cell, args, results, attributes, /*result_rank=*/form.has_y ? 3 : 2, form);
  const RecurrenceShape& s = r.shape;
  const MappedBuffer y = form.has_y ? r.Result("y", r.type, r.Sequence(s.outputs)) : MappedBuffer{};
  const MappedBuffer c = r.Result("final c", ffi::F32, {s.batch, s.units});
  const MappedBuffer h = r.Result("final h", r.type, {s.batch, s.outputs});
  if (form.has_residuals) r.ReadResiduals(kResult);
  r.Finish();

  RecurrenceCalls<RecurrenceForward> all{s, {}};
  for (int64_t i = 0; i < r.slices(); ++i) {
    all.calls.push_back(
        {r.InputsOf(i), y.Slice(i), c.Slice<float>(i), h.Slice(i), r.ResidualsOf(i)});
  }
  return all;
}

}  // namespace

RecurrenceCalls<RecurrenceForward> ReadForward(int cell, ffi::RemainingArgs args,
                                               ffi::RemainingRets results,
                                               ffi::Dictionary attributes, bool has_residuals) {
  ForwardForm form;
  form.has_residuals = has_residuals;
  return ReadForm(cell, args, results, attributes, form);
}

RecurrenceCalls<RecurrenceForward> ReadInference(int cell, ffi::RemainingArgs args,
                                                 ffi::RemainingRets results,
                                                 ffi::Dictionary attributes, bool quantized) {
  const auto is_set = [&](const char* name) {
    return attributes.contains(name) && Attribute<bool>(attributes, name);
  };
  ForwardForm form;
  form.quantized = quantized;
  form.float_kernel = quantized && is_set("without_kernel_scales");
  form.may_widen = !quantized || form.float_kernel;
  form.has_flags = !is_set("without_flags");
  form.has_y = !is_set("without_y");
  return ReadForm(cell, args, results, attributes, form);
}

RecurrenceCalls<RecurrenceForward> ReadTangents(int cell, ffi::RemainingArgs args,
                                                ffi::RemainingRets results,
                                                ffi::Dictionary attributes) {
  Reader r(cell, args, results, attributes, /*result_rank=*/3);
  const RecurrenceShape& s = r.shape;
  r.ReadResiduals(kArgument);
  const MappedBuffer y = r.Argument("y", r.type, r.Sequence(s.outputs));
  const MappedBuffer dbias = r.Argument("dbias", ffi::F32, {s.sums()});
  const MappedBuffer dc = r.Argument("dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer dh = r.Argument("dh", r.type, {s.batch, s.outputs});
  const auto tangent = [&](const std::string& name, ffi::DataType type,
                           const BufferReader::Shape& shape, bool exists = true) {
    if (!exists || !Attribute<bool>(attributes, "has_" + name)) return MappedBuffer{};
    return r.Argument(name.c_str(), type, shape);
  };
  const MappedBuffer dx = tangent("dx", r.type, r.Sequence(s.inputs));
  const MappedBuffer dkernel = tangent("dkernel", r.type, {s.inputs, s.gates()});
  const MappedBuffer drecurrent = tangent("drecurrent_kernel", r.type, {s.outputs, s.gates()});
  const MappedBuffer dpeephole =
      tangent("dpeephole", ffi::F32, r.PeepholeShape(), s.options.peepholes);
  const MappedBuffer dprojection =
      tangent("dprojection", r.type, {s.units, s.outputs}, s.projected);
  const MappedBuffer dy = r.Result("dy", r.type, r.Sequence(s.outputs));
  const MappedBuffer final_dc = r.Result("final dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer final_dh = r.Result("final dh", r.type, {s.batch, s.outputs});
  r.Finish();

  RecurrenceCalls<RecurrenceForward> all{s, {}};
  for (int64_t i = 0; i < r.slices(); ++i) {
    const RecurrenceInputs primal = r.InputsOf(i);
    RecurrenceInputs in = primal;
    in.x = dx.Slice(i);
    in.weights.bias = dbias.Slice<float>(i);
    in.weights.peephole = dpeephole.Slice<float>(i);
    in.c = dc.Slice<float>(i);
    in.h = dh.Slice(i);
    const Linearization at{
        primal.x,         primal.h,         y.Slice(i),          primal.weights.peephole,
        r.ResidualsOf(i), dkernel.Slice(i), drecurrent.Slice(i), dprojection.Slice(i)};
    all.calls.push_back({in, dy.Slice(i), final_dc.Slice<float>(i), final_dh.Slice(i), {}, at});
  }
  return all;
}

RecurrenceCalls<RecurrenceBackward> ReadBackward(int cell, ffi::RemainingArgs args,
                                                 ffi::RemainingRets results,
                                                 ffi::Dictionary attributes, bool has_residuals) {
  Reader r(cell, args, results, attributes, /*result_rank=*/2);
  const RecurrenceShape& s = r.shape;
  if (has_residuals) r.ReadResiduals(kArgument);
  const MappedBuffer y =
      has_residuals ? r.Argument("y", r.type, r.Sequence(s.outputs)) : MappedBuffer{};
  const MappedBuffer dy = r.Argument("dy", r.type, r.Sequence(s.outputs));
  const MappedBuffer final_dc = r.Argument("final dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer final_dh = r.Argument("final dh", r.type, {s.batch, s.outputs});
  const MappedBuffer dc = r.Result("dc", ffi::F32, {s.batch, s.units});
  const MappedBuffer dh = Attribute<bool>(attributes, "wants_h")
                              ? r.Result("dh", r.type, {s.batch, s.outputs})
                              : MappedBuffer{};
  const MappedBuffer dx = Attribute<bool>(attributes, "wants_x")
                              ? r.Result("dx", r.type, r.Sequence(s.inputs))
                              : MappedBuffer{};
  const auto gradient = [&](const std::string& weight, const BufferReader::Shape& shape,
                            bool exists = true) {
    if (!exists || !Attribute<bool>(attributes, "wants_" + weight)) return MappedBuffer{};
    return r.SummedResult(("d" + weight).c_str(), ffi::F32, shape);
  };
  const MappedBuffer dkernel = gradient("kernel", {s.inputs, s.gates()});
  const MappedBuffer drecurrent = gradient("recurrent_kernel", {s.outputs, s.gates()});
  const MappedBuffer dbias = gradient("bias", {s.sums()});
  const MappedBuffer dpeephole = gradient("peephole", r.PeepholeShape(), s.options.peepholes);
  const MappedBuffer dprojection = gradient("projection", {s.units, s.outputs}, s.projected);
  r.Finish();
  r.CheckSums({&dkernel, &drecurrent, &dprojection}, {&dbias, &dpeephole});

  RecurrenceCalls<RecurrenceBackward> all{s, {}};
  for (int64_t i = 0; i < r.slices(); ++i) {
    const WeightGradients dw{dkernel.Slice<float>(i), drecurrent.Slice<float>(i),
                             dbias.Slice<float>(i), dpeephole.Slice<float>(i),
                             dprojection.Slice<float>(i)};
    all.calls.push_back({r.InputsOf(i), r.ResidualsOf(i), y.Slice(i), dy.Slice(i),
                         final_dc.Slice<float>(i), final_dh.Slice(i), dx.Slice(i), dw,
                         dc.Slice<float>(i), dh.Slice(i)});
  }
  return all;
}

}  // namespace jaxlstm
