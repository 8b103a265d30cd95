// Walks the vectors of columns that a product covers, in the order in which they lie in memory.
#pragma once

#include "cpu/simd/in_place/kernels.h"
#include "cpu/simd/isa/vector.h"

namespace jaxlstm::simd {
namespace {

// One vector of a matrix's columns.
struct ColumnVector {
  int64_t group, column;  // its first column, within its group
  int lanes;              // how many columns the matrix has there; 0 past the product's end
  int64_t in_c;           // where its sums go in a row of c
  int c_lanes;            // how many of them c has room for
};

class ColumnWalk {
 public:
  // Starts at the product's vector `index`.
  ColumnWalk(const InPlaceProduct& p, int64_t index)
      : p_(p), group_(index / PerGroup(p)), vector_(p.first_vector + index % PerGroup(p)) {}

  static int64_t Count(const InPlaceProduct& p) { return PerGroup(p) * p.matrix.groups; }

  JAXLSTM_INLINE ColumnVector Next() {
    if (group_ == p_.matrix.groups) return {};
    const int64_t column = vector_ * kLanes, in_c = (vector_ * p_.matrix.groups + group_) * kLanes;
    const ColumnVector next{group_, column, LanesUpTo(column, p_.matrix.width), in_c,
                            LanesUpTo(in_c, p_.c_columns)};
    if (++vector_ == p_.end_vector) vector_ = p_.first_vector, ++group_;
    return next;
  }

 private:
  static int64_t PerGroup(const InPlaceProduct& p) { return p.end_vector - p.first_vector; }

  const InPlaceProduct& p_;
  int64_t group_, vector_;
};

JAXLSTM_INLINE void WriteSums(Vec sums, const ColumnVector& at, bool accumulate, float* c) {
  const Vec before = accumulate ? Load(c, at.in_c, at.c_lanes) : Vec{};
  Store(before + sums, c, at.in_c, at.c_lanes);
}

}  // namespace
}  // namespace jaxlstm::simd
