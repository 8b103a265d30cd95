#include "cpu/stream_binding.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>
#include <thread>

#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/loop/stream.h"

namespace jaxlstm {
namespace {

namespace nb = nanobind;
using simd::Storage;
using simd::Stream;

// [models, rows, width], with size 1 where it is shared. Only the size of its type is read.
using Buffer = nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

// A shorter run keeps the GIL, since getting it back can take far longer than the run did.
constexpr double kCyclesWorthTheGil = 30e3;

void Build(Stream* stream, int64_t models, int64_t rows, const std::vector<Buffer>& arguments,
           size_t inputs, const std::vector<Buffer>& results, const std::vector<int64_t>& scratch,
           const std::vector<int64_t>& instructions) {
  if (models < 1 || rows < 1) throw std::invalid_argument("a stream must have models and rows");
  std::vector<simd::LoopBuffer> buffers;
  for (const std::vector<Buffer>* group : {&arguments, &results}) {
    for (const Buffer& buffer : *group) {
      const int64_t* const sizes = buffer.shape_ptr();
      buffers.push_back({const_cast<void*>(buffer.data()),
                         {1, sizes[0], sizes[1], sizes[2]},
                         static_cast<int64_t>(buffer.itemsize()),
                         group == &results ? Storage::kResult : Storage::kArgument});
    }
  }
  const simd::Loop loop =
      simd::ReadLoop({/*steps=*/1, models, rows, /*reverse=*/false, {}, {}}, buffers,
                     {scratch.data(), scratch.size()}, {instructions.data(), instructions.size()});
  new (stream) Stream(simd::ActiveKernels(), loop, inputs, std::thread::hardware_concurrency());
}

void Run(Stream& stream) {
  if (stream.cycles() < kCyclesWorthTheGil) return stream.Run();
  const nb::gil_scoped_release release;
  stream.Run();
}

// Copies the bytes of a frame into the first buffer, in a fraction of NumPy's time, and runs. It
// returns false, and does nothing, unless they lie side by side and are as many.
bool RunOn(Stream& stream, nb::handle frame) {
  const simd::Memory& memory = stream.buffer(0);
  Py_buffer view;
  if (PyObject_GetBuffer(frame.ptr(), &view, PyBUF_SIMPLE) != 0) return PyErr_Clear(), false;
  const bool fits = view.len == memory.bytes;
  if (fits) std::memcpy(memory.data, view.buf, view.len);
  PyBuffer_Release(&view);
  if (fits) Run(stream);
  return fits;
}

nb::ndarray<nb::numpy, uint8_t> BytesOf(Stream& stream, size_t index) {
  const simd::Memory& memory = stream.buffer(index);
  return {memory.data, {static_cast<size_t>(memory.bytes)}, nb::find(stream)};
}

}  // namespace

void ExportStream(nb::module_& module) {
  nb::class_<Stream>(module, "Stream")
      .def("__init__", Build)
      .def(nb::init<const Stream&>())
      .def("run", Run)
      .def("run_on", RunOn)
      .def("bytes_of", BytesOf);
}

}  // namespace jaxlstm
