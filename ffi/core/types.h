// The element types of users' arrays.
#pragma once

#include <cstdint>

namespace jaxlstm {

enum class Type { kF32, kBF16, kF16 };

constexpr int64_t SizeOf(Type type) { return type == Type::kF32 ? 4 : 2; }

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// An int8 matrix is [groups, strips, quads, kStrip, kQuad], as in jaxlstm/_runtime/int8.py.
constexpr int64_t kStrip = 16, kQuad = 4;
constexpr int64_t kMostInt8Depth = 1 << 17;      // beyond which a sum might not fit 32 bits
constexpr float kSmallestInt8Range = 0x1p-100f;  // a row of smaller entries is scaled as for this

// Element `at` of an array of `type`.
inline void* Offset(const void* array, Type type, int64_t at) {
  return const_cast<char*>(static_cast<const char*>(array)) + at * SizeOf(type);
}

}  // namespace jaxlstm
