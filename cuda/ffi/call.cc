#include "ffi/call.h"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace jax_ops {
namespace {

// Leaves kernels room to add a tile, or two extents, without overflowing 32 bits.
constexpr int64_t kMaxSmallExtent = int64_t{1} << 30;

auto* Find(auto& buffers, std::string_view name) {
  const auto found = std::ranges::find(buffers, name, &Call::Buffer::name);
  return found == buffers.end() ? nullptr : &*found;
}

}  // namespace

Call::Call(Contents contents) : contents_(std::move(contents)) {
  if (contents_.plan) contents_.queue.planned = &contents_.plan->launches;
  if (Flag("portable", false)) contents_.queue.device = device().Portable();
}

bool Call::HasInput(std::string_view name) const { return Find(contents_.operands, name); }

DType Call::TypeOf(std::string_view input) const {
  const Buffer* buffer = Find(contents_.operands, input);
  return buffer ? buffer->type : DType::kOther;
}

DType Call::FloatTypeOf(std::string_view input) {
  const Buffer* buffer = Find(contents_.operands, input);
  if (buffer && buffer->type <= DType::kFloat64) return buffer->type;
  Fail(input, buffer ? "must be float16, bfloat16, float32 or float64" : "is missing");
  return DType::kFloat32;
}

const void* Call::Input(std::string_view name, std::string_view axes, DType type) {
  if (!HasInput(name)) Fail(name, "is missing");
  return OptionalInput(name, axes, type);
}

void* Call::Output(std::string_view name, std::string_view axes, DType type) {
  if (!Find(contents_.results, name)) Fail(name, "is missing");
  return OptionalOutput(name, axes, type);
}

const void* Call::OptionalInput(std::string_view name, std::string_view axes, DType type) {
  return CheckFull(Find(contents_.operands, name), axes, type);
}

void* Call::OptionalOutput(std::string_view name, std::string_view axes, DType type) {
  return CheckFull(Find(contents_.results, name), axes, type);
}

Shared Call::SharedInput(std::string_view name, std::string_view axes, DType type) {
  Buffer* const buffer = Find(contents_.operands, name);
  if (!buffer) return {};
  const int64_t batch = CheckCore(*buffer, axes, type);
  if (batch_ % batch != 0) Fail(name, "has a batch size that does not divide the others'");
  return {buffer->data, std::max<int64_t>(batch_ / batch, 1)};
}

void* Call::SharedOutput(std::string_view name, std::string_view axes, DType type,
                         const Shared& like) {
  Buffer* const buffer = Find(contents_.results, name);
  if (!buffer) return nullptr;
  if (CheckCore(*buffer, axes, type) * like.repeat != batch_)
    Fail(name, "must have the batch size of its operand");
  return buffer->data;
}

void* Call::Workspace(std::string_view name, std::string_view axes, DType type, bool wanted,
                      std::initializer_list<Extent> extents) {
  if (contents_.plan) {
    if (!wanted) return nullptr;
    contents_.plan->workspace.push_back({name, axes, type});
    for (const Extent& formula : extents)
      Suggest(formula), extents_[formula.axis] = Evaluate(formula);
    return kNoData;
  }
  void* const data = OptionalOutput(name, axes, type);
  if (!AreAligned(16, data)) Fail(name, "must be aligned to 16 bytes");
  const bool suffices = std::ranges::all_of(extents, [&](const Extent& formula) {
    return formula.may_be_less || extent(formula.axis) >= Evaluate(formula);
  });
  return wanted && suffices ? data : nullptr;
}

void Call::Suggest(Extent extent) {
  if (contents_.plan) contents_.plan->extents.push_back(extent);
}

void Call::PreferXla(const char* reason) {
  if (contents_.plan && reason) contents_.plan->why_xla_is_faster = reason;
}

int64_t Call::Evaluate(const Extent& formula) const {
  int64_t size = formula.base;
  for (const char axis : formula.along) size += CeilDiv(extent(axis), formula.step);
  return size;
}

int64_t Call::extent(char axis) const { return std::max<int64_t>(extents_[axis], 1); }

int Call::SmallExtent(char axis) {
  if (extent(axis) <= kMaxSmallExtent) return static_cast<int>(extent(axis));
  Fail(std::string("axis ") + axis, "is longer than 2^30");
  return 1;
}

int64_t Call::Integer(std::string_view name, int64_t least, int64_t most,
                      std::optional<int64_t> fallback) {
  const Attribute attribute = contents_.attribute(name);
  if (fallback && std::holds_alternative<std::monostate>(attribute)) return *fallback;
  const int64_t* const value = std::get_if<int64_t>(&attribute);
  if (value && least <= *value && *value <= most) return *value;
  Fail(name,
       "must be an int64 attribute from " + std::to_string(least) + " to " + std::to_string(most));
  return least;
}

double Call::Real(std::string_view name, std::optional<double> fallback) {
  const Attribute attribute = contents_.attribute(name);
  if (fallback && std::holds_alternative<std::monostate>(attribute)) return *fallback;
  if (const double* const value = std::get_if<double>(&attribute)) return *value;
  Fail(name, "must be a float64 attribute");
  return 0;
}

void Call::Require(bool condition, std::string_view message) {
  if (!condition && error_.empty()) error_ = message;
}

void Call::Fail(std::string_view name, std::string_view problem) {
  Require(false, std::string(name) + " " + std::string(problem));
}

// Passing over a buffer would give a wrong answer to a program that was saved by a later release.
void Call::RefuseUnknownBuffers() {
  for (const auto* buffers : {&contents_.operands, &contents_.results}) {
    for (const Buffer& buffer : *buffers) {
      if (buffer.is_known) continue;
      Fail(buffer.name.empty() ? "a buffer with no name" : buffer.name,
           "is not a buffer that this call takes in this version of jax_ops");
    }
  }
}

int64_t Call::CheckCore(Buffer& buffer, std::string_view axes, DType type) {
  buffer.is_known = true;
  if (buffer.type != type) Fail(buffer.name, "has the wrong element type");
  // A buffer without a hoisted axis comes as copies along it, of which the kernel uses the first.
  std::string listed(contents_.hoisted_axes);
  std::ranges::copy_if(axes, std::back_inserter(listed), [&](char axis) {
    return contents_.hoisted_axes.find(axis) == std::string::npos;
  });
  if (buffer.shape.size() < listed.size() || std::ranges::count(buffer.shape, 0)) {
    Fail(buffer.name, "must be a non-empty array with axes [..., " + listed + "]");
    return 1;
  }
  const auto core = buffer.shape.end() - listed.size();
  for (size_t i = 0; i < listed.size(); ++i) {
    if (axes.find(listed[i]) == std::string_view::npos) continue;
    int64_t& known = extents_[listed[i]];
    if (known == 0) known = core[i];
    if (known != core[i]) {
      Fail(buffer.name, "has extent " + std::to_string(core[i]) + " on axis " + listed[i] +
                            ", where the other buffers have " + std::to_string(known));
    }
  }
  return std::accumulate(buffer.shape.begin(), core, int64_t{1}, std::multiplies<>());
}

void* Call::CheckFull(Buffer* buffer, std::string_view axes, DType type) {
  if (!buffer) return nullptr;
  const int64_t batch = CheckCore(*buffer, axes, type);
  if (batch_ == 0) batch_ = batch;
  if (batch_ != batch) Fail(buffer->name, "has a different batch size from the other buffers");
  return buffer->data;
}

Status Call::Explain(cudaError_t error) {
  if (error == cudaSuccess) return {};
  std::string message = cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message +=
        ". The kernels need compute capability 8.0 or later, and a build that covers this "
        "GPU; pass implementation=\"xla\" to run without them";
  } else if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the NVIDIA driver to one for CUDA " +
               std::to_string(CUDART_VERSION / 1000) + "." +
               std::to_string(CUDART_VERSION % 1000 / 10) + ", or pass implementation=\"xla\"";
  }
  return {message, /*is_callers_fault=*/false};
}

}  // namespace jax_ops
