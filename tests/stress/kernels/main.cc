// Runs the CPU kernels without Python or XLA, for sanitizers and for other architectures. Each
// array has an allocation of exactly its size. The arguments are an instruction set and a thread
// count. Each line of output is one result: the bits in its type, and then its values.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/simd/in_place/matrix.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rnn/run.h"
#include "cpu/simd/rows/output_layer.h"
#include "cpu/simd/rows/run.h"

namespace jaxlstm::simd {
namespace {

std::minstd_rand generator;

struct Array {
  Array(Type type, int64_t count, float scale = 0)
      : type(type), count(count), bytes(count * SizeOf(type)) {
    std::vector<float> values(count);
    for (float& value : values) value = scale * (generator() % 2001 - 1000.f) / 1000;
    ActiveKernels().gemm.narrow(type, values.data(), count, bytes.data());
  }

  void* data() { return bytes.data(); }
  float* floats() { return static_cast<float*>(data()); }

  // `precision` is the type of the call.
  void Print(Type precision) const {
    std::vector<float> values(RoundUp(count, ActiveKernels().gemm.lanes));
    ActiveKernels().gemm.widen(type, bytes.data(), count, values.data());
    std::printf("%s", precision == Type::kF32   ? "float32"
                      : precision == Type::kF16 ? "float16"
                                                : "bfloat16");
    for (int64_t i = 0; i < count; i += 1 + count / 999) std::printf(" %.9g", values[i]);
    std::printf("\n");
  }

  Type type;
  int64_t count;
  std::vector<char> bytes;
};

constexpr Type kWide = Type::kF32;

// Random weights, also in the padding, which meets only zeros.
struct Int8Matrix {
  Int8Matrix(int64_t depth, int64_t groups, int64_t width)
      : values(groups * RoundUp(width, kStrip) * RoundUp(depth, kQuad)),
        scales(kWide, groups * width, 1e-3f) {
    for (int8_t& value : values) value = generator() % 255 - 127;
  }

  std::vector<int8_t> values;
  Array scales;
};

// The final carry alone, with int8 in place of the matrices of `in`.
void Int8Recurrence(const ThreadPool& pool, RecurrenceShape s, RecurrenceInputs in) {
  const int gates = s.kind().gates;
  Int8Matrix kernel(s.inputs, gates, s.units), recurrent(s.outputs, gates, s.units);
  Int8Matrix projection(s.units, s.projected, s.outputs);
  s.quantized = true;
  const void* const floats = in.weights.kernel;
  in.weights = {kernel.values.data(),      recurrent.values.data(),   in.weights.bias,
                in.weights.peephole,       projection.values.data(),  kernel.scales.floats(),
                recurrent.scales.floats(), projection.scales.floats()};
  Array c(kWide, s.batch * s.units), h(s.type, s.batch * s.outputs);
  RunRecurrence(ActiveKernels(), pool, s,
                {RecurrenceForward{in, nullptr, c.floats(), h.data(), {}}});
  // One CPU's last bit can round h to the next integer, which is as coarse as bfloat16.
  c.Print(Type::kBF16);

  s.float_kernel = true;
  in.weights.kernel = floats;
  in.weights.kernel_scales = nullptr;
  RunRecurrence(ActiveKernels(), pool, s,
                {RecurrenceForward{in, nullptr, c.floats(), h.data(), {}}});
  c.Print(Type::kBF16);

  Int8Matrix dense(s.inputs, 1, s.units);
  Array y(kWide, s.steps * s.batch * s.units);
  RunInt8Product(ActiveKernels(), pool, s.type, in.x, s.steps * s.batch,
                 {dense.values.data(), dense.scales.floats(), s.inputs, 1, s.units}, y.floats());
  y.Print(kWide);
}

void Recurrence(const ThreadPool& pool, const RecurrenceShape& s) {
  const int64_t tokens = s.steps * s.batch;
  Array x(s.type, tokens * s.inputs, 1), kernel(s.type, s.inputs * s.gates(), 0.3f);
  Array recurrent(s.type, s.outputs * s.gates(), 0.1f), bias(kWide, s.sums(), 0.5f);
  // An absent weight has no elements, and so its pointer is null.
  Array peephole(kWide, s.peepholes(), 0.5f);
  Array projection(s.type, s.projected * s.units * s.outputs, 0.1f);
  Array c(kWide, s.batch * s.units, 1), h(s.type, s.batch * s.outputs, 1);
  std::vector<uint8_t> flags(tokens);
  for (uint8_t& flag : flags) flag = generator() % 5 ? kLive : generator() % 4;
  const bool reverse = s.time_major;
  const Weights weights{kernel.data(), recurrent.data(), bias.floats(), peephole.floats(),
                        projection.data()};
  const RecurrenceInputs in{x.data(), weights, c.floats(), h.data(), flags.data(), &reverse};

  Array y(s.type, tokens * s.outputs), final_c = c, final_h = h;
  Array saved_gates(kWide, tokens * s.sums()), saved_c(kWide, tokens * s.units);
  const Residuals saved{saved_gates.floats(), saved_c.floats()};
  RunRecurrence(ActiveKernels(), pool, s,
                {RecurrenceForward{in, y.data(), final_c.floats(), final_h.data(), saved}});

  Array dy(s.type, y.count, 1), dx = x, dc = c, dh = h, dbias = bias, dpeephole = peephole;
  Array dkernel(kWide, kernel.count), drecurrent(kWide, recurrent.count);
  Array dprojection(kWide, projection.count);
  const WeightGradients dw{dkernel.floats(), drecurrent.floats(), dbias.floats(),
                           dpeephole.floats(), dprojection.floats()};
  RunRecurrence(ActiveKernels(), pool, s,
                {RecurrenceBackward{in, saved, y.data(), dy.data(), c.floats(), h.data(), dx.data(),
                                    dw, dc.floats(), dh.data()}});
  for (const Array* a : {&y, &final_c, &final_h, &dx, &dkernel, &drecurrent, &dbias, &dpeephole,
                         &dprojection, &dc, &dh}) {
    a->Print(s.type);
  }

  // Two calls of one model, each with its own gradient of the bias.
  Array other_dbias = bias, other_dc = c;
  RecurrenceBackward first{in,       saved,   y.data(), dy.data(),   c.floats(),
                           h.data(), nullptr, dw,       dc.floats(), nullptr};
  RecurrenceBackward second = first;
  second.dw.bias = other_dbias.floats();
  second.dc = other_dc.floats();
  RunRecurrence(ActiveKernels(), pool, s, {first, second});
  for (const Array* a : {&drecurrent, &other_dbias, &dpeephole}) a->Print(s.type);

  // Each operand serves as its own tangent.
  const Linearization at{x.data(), h.data(),      y.data(),         peephole.floats(),
                         saved,    kernel.data(), recurrent.data(), projection.data()};
  RunRecurrence(ActiveKernels(), pool, s,
                {RecurrenceForward{in, dy.data(), dc.floats(), dh.data(), {}, at}});
  dy.Print(s.type);
  Int8Recurrence(pool, s, in);
}

// Every cell, and one with a projection.
void Recurrences(const ThreadPool& pool, RecurrenceShape s) {
  const Activation gate{Activation::kSigmoid, 0, 0}, other{Activation::kSoftsign, 0, 0};
  s.outputs = s.units;
  for (s.cell = 0; s.cell < AllCells::kCount; ++s.cell) {
    // In 16 bits, rounding would decide which values are clipped.
    const float clip = s.type == Type::kF32 ? 0.9f : INFINITY;
    s.options = {s.kind().peepholes > 0, clip, gate, other, other};
    Recurrence(pool, s);
  }
  s.cell = 0;
  s.options = {};
  s.projected = true;
  s.outputs = s.units / 2 + 2;
  Recurrence(pool, s);
}

void Rows(const ThreadPool& pool, Type type, int64_t outer, int64_t width, int64_t inner) {
  const int64_t count = outer * width * inner;
  Array x(type, count, 4), y = x, dy(type, count, 1), dx = x;
  std::vector<uint8_t> mask(count);
  for (uint8_t& keep : mask) keep = generator() % 4 != 0;
  const float scale = 0.5f;
  for (bool log : {false, true}) {
    const SoftmaxSetup setup{
        1, outer, width, inner, type, type, log, &scale, log ? nullptr : mask.data()};
    Run(ActiveKernels().rows, pool, SoftmaxForward{setup, x.data(), y.data()});
    Run(ActiveKernels().rows, pool, SoftmaxBackward{setup, y.data(), dy.data(), dx.data()});
    y.Print(type), dx.Print(type);
  }

  const int64_t rows = outer * inner;
  std::vector<int32_t> labels(rows);
  for (int32_t& label : labels) label = generator() % (width + 1) - 1;
  std::vector<LogSumExp> saved(rows);
  Array loss(kWide, rows);
  for (const void* targets : {static_cast<void*>(nullptr), dy.data()}) {
    const CrossEntropySetup setup{rows,          width, type,    0.1f, x.data(),
                                  labels.data(), inner, targets, type};
    Run(ActiveKernels().rows, pool, CrossEntropyForward{setup, loss.floats(), saved.data()});
    Run(ActiveKernels().rows, pool,
        CrossEntropyBackward{setup, saved.data(), loss.floats(), dx.data(), loss.floats()});
    loss.Print(type), dx.Print(type);
  }

  for (Function f : {Function::kErf, Function::kTanh, Function::kSigmoid, Function::kExp}) {
    Run(ActiveKernels().rows, pool, Elementwise{f, false, type, count, x.data(), y.data()});
    y.Print(type);
  }
  Run(ActiveKernels().rows, pool,
      Elementwise{Function::kLog, false, type, count, y.data(), dx.data()});
  dx.Print(type);
}

// In one call, and then in two, with and without the logits kept between them.
void Output(const ThreadPool& pool, Type type, int64_t rows, int64_t inputs, int64_t classes) {
  Array x(type, rows * inputs, 1), kernel(type, inputs * classes, 0.3f);
  const int64_t groups = rows % 17 ? 1 : 17;
  Array bias(kWide, groups * classes, 1), class_weights(kWide, bias.count, 1);
  Array dloss(kWide, rows, 1), loss(kWide, rows);
  Array dx(kWide, x.count), dkernel(kWide, kernel.count), dbias(kWide, bias.count);
  Array logits(kWide, rows * classes);
  std::vector<int32_t> labels(rows);
  for (int32_t& label : labels) label = generator() % 5 ? generator() % classes : kIgnoredLabel;
  std::vector<LogSumExp> saved(rows);
  OutputLayer call{};
  call.rows = rows, call.inputs = inputs, call.classes = classes, call.most_rows = 300;
  call.type = type, call.smoothing = 0.1f, call.z_loss = 0.01f, call.soft_cap = groups > 1 ? 5 : 0;
  call.x = x.data(), call.kernel = kernel.data(), call.bias = {bias.floats(), groups};
  call.labels = labels.data(), call.class_weights = {class_weights.floats(), groups};
  call.dloss = dloss.floats(), call.loss = loss.floats(), call.saved = saved.data();
  call.dx = dx.floats(), call.dkernel = dkernel.floats(), call.dbias = {dbias.floats(), groups};
  const auto run = [&](const OutputLayer& pass) {
    RunOutputLayers(ActiveKernels(), pool, {pass});
    for (const Array* a : {&loss, &dx, &dkernel, &dbias}) a->Print(type);
  };
  run(call);
  for (float* kept : {logits.floats(), static_cast<float*>(nullptr)}) {
    call.transposed = !call.transposed, call.logits = kept;
    OutputLayer forward = call, backward = call;
    forward.dloss = forward.dx = forward.dkernel = forward.dbias.data = nullptr;
    if (kept) backward.loss = nullptr;
    run(forward), run(backward);
  }
}

void Everything(int threads) {
  std::vector<std::thread> helpers;
  const ThreadPool pool{threads, [&](std::function<void()> task) { helpers.emplace_back(task); }};
  const int64_t sizes[][4] = {{1, 1, 1, 1},    {5, 3, 7, 9},      {11, 70, 19, 67},
                              {3, 9, 33, 290}, {2, 300, 259, 17}, {1, 3, 440, 470}};
  for (Type type : {Type::kF32, Type::kBF16, Type::kF16}) {
    for (const auto& [steps, batch, inputs, units] : sizes) {
      RecurrenceShape shape{};
      shape.type = type;
      shape.steps = steps, shape.batch = batch, shape.inputs = inputs, shape.units = units;
      shape.time_major = batch % 2 == 1;
      Recurrences(pool, shape);
    }
    Rows(pool, type, 3, 5, 1), Rows(pool, type, 2, 7, 13), Rows(pool, type, 67, 4099, 1);
    Rows(pool, type, 14001, 10, 1), Rows(pool, type, 67, 19, 1), Rows(pool, type, 1, 263, 531);
    Rows(pool, type, 1401, 33, 3), Rows(pool, type, 5, 131, 32);
    Output(pool, type, 1, 1, 1), Output(pool, type, 37, 19, 1301), Output(pool, type, 901, 35, 27);
  }
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace
}  // namespace jaxlstm::simd

int main(int, char** argv) {
  jaxlstm::simd::UseInstructionSet(argv[1]);
  jaxlstm::simd::Everything(std::stoi(argv[2]));
}
