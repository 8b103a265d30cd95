// Scratch memory, and advice on the pages of large outputs.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxlstm::simd {

// Asks for huge pages under memory that is about to be written for the first time. Large buffers
// come fresh from the operating system on every call, and faulting them in 4 KB at a time can cost
// as much as the arithmetic.
void AdviseHugePages(void* data, int64_t bytes);

// Uninitialised floats, aligned for any vector. Throws std::bad_alloc. Up to 128 MB of released
// scratch is kept for later calls, which then find it mapped already.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  float* data() const { return data_.get(); }

 private:
  struct Release {
    int64_t bytes;
    void operator()(float* data) const;
  };
  std::unique_ptr<float, Release> data_;
};

// Uninitialised rows, each aligned for any vector and padded to a whole number of them.
class ScratchMatrix {
 public:
  ScratchMatrix(int64_t rows, int64_t columns);
  float* operator[](int64_t row) const { return storage_.data() + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  Scratch storage_;
};

}  // namespace jaxlstm::simd
