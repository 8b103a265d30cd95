// The operations of a loop's program, and the function that runs those which stay within a row.
//
// Every value is a 32-bit word: a float, an integer, or a boolean that is the integer 0 or 1. Only
// widening, narrowing and the int8 product see other sizes. An instruction covers `outer` lines of
// `inner` elements in each row. jaxlstm/_loops/instructions.py is the other side.
#pragma once

#include <cstdint>

namespace jaxlstm::simd {

// How an operation walks its operands. `o` counts lines and `i` counts elements.
enum class Form {
  kMap,          // to[o][i] = f(a, b, c, d). Along i, `to` is dense, and a source may repeat.
  kCopy,         // to[o][i] = a[o][i], with any strides
  kReduceInner,  // to[o] = f over i of (a, b), which are as for kMap
  kReduceOuter,  // to[i] = f over o of (a, b), likewise
  kLookUp,       // to[o][i] = a[o][i], moved on by `stride` times b[o], which is kept below `depth`
  kProduct,      // to[o] = a[o] times the matrix b, which has `depth` rows and `inner` columns.
                 // One of int8 lies as core/types.h says, and c has its scales.
  kSum,          // to = the sum over o, rows and steps of b[o], or of its outer product with a[o]
};

// The name, the form, how many sources it reads, and the bytes in an element of `to` and of `a`.
#define JAXLSTM_LOOP_OPERATIONS(X)         \
  X(copy, kCopy, 1, 4, 4)                  \
  X(widen_bfloat16, kMap, 1, 4, 2)         \
  X(widen_float16, kMap, 1, 4, 2)          \
  X(widen_8_bits, kMap, 1, 4, 1)           \
  X(widen_16_bits, kMap, 1, 4, 2)          \
  X(narrow_bfloat16, kMap, 1, 2, 4)        \
  X(narrow_float16, kMap, 1, 2, 4)         \
  X(narrow_8_bits, kMap, 1, 1, 4)          \
  X(narrow_16_bits, kMap, 1, 2, 4)         \
  X(round_to_bfloat16, kMap, 1, 4, 4)      \
  X(round_to_float16, kMap, 1, 4, 4)       \
  X(round_to_even, kMap, 1, 4, 4)          \
  X(to_float, kMap, 1, 4, 4)               \
  X(to_int, kMap, 1, 4, 4)                 \
  X(exp, kMap, 1, 4, 4)                    \
  X(expm1, kMap, 1, 4, 4)                  \
  X(log, kMap, 1, 4, 4)                    \
  X(log1p, kMap, 1, 4, 4)                  \
  X(tanh, kMap, 1, 4, 4)                   \
  X(logistic, kMap, 1, 4, 4)               \
  X(erf, kMap, 1, 4, 4)                    \
  X(erfc, kMap, 1, 4, 4)                   \
  X(erf_inv, kMap, 1, 4, 4)                \
  X(sqrt, kMap, 1, 4, 4)                   \
  X(sin, kMap, 1, 4, 4)                    \
  X(cos, kMap, 1, 4, 4)                    \
  X(pow, kMap, 2, 4, 4)                    \
  X(add, kMap, 2, 4, 4)                    \
  X(sub, kMap, 2, 4, 4)                    \
  X(mul, kMap, 2, 4, 4)                    \
  X(div, kMap, 2, 4, 4)                    \
  X(max, kMap, 2, 4, 4)                    \
  X(min, kMap, 2, 4, 4)                    \
  X(eq, kMap, 2, 4, 4)                     \
  X(lt, kMap, 2, 4, 4)                     \
  X(le, kMap, 2, 4, 4)                     \
  X(int_add, kMap, 2, 4, 4)                \
  X(int_sub, kMap, 2, 4, 4)                \
  X(int_mul, kMap, 2, 4, 4)                \
  X(int_div, kMap, 2, 4, 4)                \
  X(unsigned_div, kMap, 2, 4, 4)           \
  X(int_eq, kMap, 2, 4, 4)                 \
  X(int_lt, kMap, 2, 4, 4)                 \
  X(bit_and, kMap, 2, 4, 4)                \
  X(bit_or, kMap, 2, 4, 4)                 \
  X(bit_xor, kMap, 2, 4, 4)                \
  X(shift_left, kMap, 2, 4, 4)             \
  X(shift_right_logical, kMap, 2, 4, 4)    \
  X(shift_right_arithmetic, kMap, 2, 4, 4) \
  X(select, kMap, 3, 4, 4)                 \
  X(add_add, kMap, 3, 4, 4)                \
  X(mul_add, kMap, 3, 4, 4)                \
  X(mul_mul, kMap, 3, 4, 4)                \
  X(threefry_first, kMap, 4, 4, 4)         \
  X(threefry_second, kMap, 4, 4, 4)        \
  X(threefry_xor, kMap, 4, 4, 4)           \
  X(dot_inner, kReduceInner, 2, 4, 4)      \
  X(max_inner, kReduceInner, 1, 4, 4)      \
  X(argmax_inner, kReduceInner, 1, 4, 4)   \
  X(int_sum_inner, kReduceInner, 1, 4, 4)  \
  X(int_max_inner, kReduceInner, 1, 4, 4)  \
  X(dot_outer, kReduceOuter, 2, 4, 4)      \
  X(look_up, kLookUp, 2, 4, 4)             \
  X(product, kProduct, 2, 4, 4)            \
  X(transposed_product, kProduct, 2, 4, 4) \
  X(int8_product, kProduct, 3, 4, 4)       \
  X(sum_of_outer_products, kSum, 2, 4, 4)  \
  X(sum_of_rows, kSum, 2, 4, 4)

#define JAXLSTM_NAME(name, ...) name,
enum class Operation : int64_t { JAXLSTM_LOOP_OPERATIONS(JAXLSTM_NAME) };
#undef JAXLSTM_NAME

// Where an instruction finds one operand. Every stride is in bytes.
struct Operand {
  char* data;
  int64_t step_stride;
  int64_t tile_stride;  // for each row before the tile. It is 0 in memory that every tile reuses.
  int64_t row_stride, outer_stride, inner_stride;
};

struct BoundInstruction {
  Operation operation;
  bool is_flat;  // whether each row continues the one before in every operand, as one long line
  int64_t outer, inner, depth, stride;
  Operand to, a, b, c, d;
};

// Some rows of one step.
struct RowTile {
  int64_t step, first_row, rows;
};

struct LoopKernels {
  // Runs instructions of the forms before kProduct.
  void (*run)(const BoundInstruction* first, const BoundInstruction* last, RowTile tile);
};

}  // namespace jaxlstm::simd
