#include "ffi/handler.h"

#include <algorithm>
#include <cstdlib>

#include "xla/ffi/api/ffi.h"

namespace jax_ops {
namespace {

namespace ffi = xla::ffi;

// For saved programs. The others have the attribute "portable" if it is set as they are lowered.
const bool kIsPortableAtLoad = [] {
  const char* const value = std::getenv("JAX_OPS_PORTABLE");
  return value && std::string_view(value) == "1";
}();

DType FromXla(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F16:
      return DType::kFloat16;
    case ffi::DataType::BF16:
      return DType::kBFloat16;
    case ffi::DataType::F32:
      return DType::kFloat32;
    case ffi::DataType::F64:
      return DType::kFloat64;
    case ffi::DataType::S32:
      return DType::kInt32;
    case ffi::DataType::PRED:
      return DType::kBool;
    case ffi::DataType::F8E4M3FN:
      return DType::kFloat8;
    default:
      return DType::kOther;
  }
}

std::string_view TakeWord(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(words.size(), word.size() + 1));
  return word;
}

Call::Buffer Describe(std::string_view name, const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {
      name, buffer.untyped_data(), FromXla(buffer.element_type()), {shape.begin(), shape.end()}};
}

Call Decode(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
            const ffi::Dictionary& attributes, bool loads_only) {
  const auto text = [&](std::string_view name) {
    const auto value = attributes.get<std::string_view>(name);
    return value.has_value() ? *value : std::string_view();
  };
  const Device device = kIsPortableAtLoad ? CurrentDevice().Portable() : CurrentDevice();
  Call::Contents contents{.queue = {.device = device, .stream = stream, .loads_only = loads_only},
                          .hoisted_axes = text("hoisted_axes")};
  std::string_view names = text("operands");
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto buffer = operands.get<ffi::AnyBuffer>(i);
    if (buffer.has_value()) contents.operands.push_back(Describe(TakeWord(names), *buffer));
  }
  names = text("results");
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    if (buffer.has_value()) contents.results.push_back(Describe(TakeWord(names), **buffer));
  }
  contents.attribute = [&attributes](std::string_view name) -> Call::Attribute {
    if (!attributes.contains(name)) return std::monostate();
    if (const auto value = attributes.get<int64_t>(name); value.has_value()) return *value;
    if (const auto value = attributes.get<double>(name); value.has_value()) return *value;
    return nullptr;
  };
  return Call(std::move(contents));
}

template <ffi::ExecutionStage kStage>
const ffi::Ffi* Bind(Status (*function)(Call&)) {
  const auto run = [function](cudaStream_t stream, ffi::RemainingArgs operands,
                              ffi::RemainingRets results, ffi::Dictionary attributes) {
    constexpr bool kLoadsOnly = kStage == ffi::ExecutionStage::kInitialize;
    // XLA initializes before every run, which should cost a program for one device nothing.
    if (kLoadsOnly && !attributes.contains("preload")) return ffi::Error::Success();
    Call call = Decode(stream, operands, results, attributes, kLoadsOnly);
    const Status status = function(call);
    if (status.message.empty()) return ffi::Error::Success();
    return status.is_callers_fault ? ffi::Error::InvalidArgument("jax_ops: " + status.message)
                                   : ffi::Error::Internal("jax_ops: " + status.message);
  };
  // Never freed: XLA may call a handler until the process ends.
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(run, {ffi::Traits::kCmdBufferCompatible})
      .release();
}

}  // namespace

Handler::Handler(Status (*function)(Call&))
    : initialize_(Bind<ffi::ExecutionStage::kInitialize>(function)),
      execute_(Bind<ffi::ExecutionStage::kExecute>(function)) {}

XLA_FFI_Error* Handler::operator()(XLA_FFI_CallFrame* frame) const {
  const bool initializes = frame->stage == XLA_FFI_ExecutionStage_INITIALIZE;
  return static_cast<const ffi::Ffi*>(initializes ? initialize_ : execute_)->Call(frame);
}

}  // namespace jax_ops
