// Scratch memory, and advice on the pages of large outputs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// Asks for huge pages under memory that is about to be written for the first time. Large buffers
// come fresh from the operating system on every call, and faulting them in 4 KB at a time can cost
// as much as the arithmetic.
void AdviseHugePages(void* data, int64_t bytes);

struct Output {
  void* data;  // null if the call has no such output
  int64_t bytes;
};

// Has the threads fault in different huge pages at once, which spoils the arrays' contents. Threads
// that write side by side would otherwise each clear every page, or wait for the one that does.
void TouchHugePages(const std::vector<Output>& outputs, Team& team);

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
