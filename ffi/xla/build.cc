#include "xla/build.h"

#include <array>
#include <string_view>
#include <utility>

namespace jaxlstm {

const char kBuild[] = JAXLSTM_BUILD;

namespace {

constexpr char kRefusal[] =
    "jaxlstm: this program was made with another build of jaxlstm. Build it again: export it with "
    "the jaxlstm that is installed here, or clear JAX's compilation cache if it came from there.";

std::string_view Text(const void* span) {
  const auto* bytes = static_cast<const XLA_FFI_ByteSpan*>(span);
  return {bytes->ptr, bytes->len};
}

// XLA sorts attributes by name, so the underscore puts this one first.
bool IsOfThisBuild(const XLA_FFI_Attrs& attributes) {
  return attributes.size > 0 && Text(attributes.names[0]) == "_build" &&
         attributes.types[0] == XLA_FFI_AttrType_STRING && Text(attributes.attrs[0]) == kBuild;
}

XLA_FFI_Error* CheckAndCall(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  // XLA also calls a handler with no program, to ask for its version and traits.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return handler(frame);
  }
  if (!IsOfThisBuild(frame->attrs)) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, kRefusal,
                                    XLA_FFI_Error_Code_FAILED_PRECONDITION};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
  XLA_FFI_CallFrame rest = *frame;
  --rest.attrs.size, ++rest.attrs.types, ++rest.attrs.names, ++rest.attrs.attrs;
  return handler(&rest);
}

// A handler is a plain function that can hold no state, so each gets a slot and a function for it.
constexpr size_t kSlots = 128;
std::array<XLA_FFI_Handler*, kSlots> handlers;
size_t slots_taken = 0;

template <size_t... kSlot>
constexpr std::array<XLA_FFI_Handler*, kSlots> Checkers(std::index_sequence<kSlot...>) {
  return {[](XLA_FFI_CallFrame* frame) { return CheckAndCall(handlers[kSlot], frame); }...};
}

}  // namespace

XLA_FFI_Handler* ForThisBuildOnly(XLA_FFI_Handler* handler) {
  handlers.at(slots_taken) = handler;
  return Checkers(std::make_index_sequence<kSlots>())[slots_taken++];
}

}  // namespace jaxlstm
