// The element types of users' arrays.
#pragma once

#include <cstdint>

namespace jaxlstm {

enum class Type { kF32, kBF16, kF16 };

constexpr int64_t SizeOf(Type type) { return type == Type::kF32 ? 4 : 2; }

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace jaxlstm
