// One FFI call, as a handler sees it: named buffers and attributes, checked as they are read.
//
// A buffer's shape is the batch axes followed by its core axes, which a signature such as "nc"
// names with one letter each. Every buffer must have the same batch size, and a letter the same
// extent everywhere. The first failed check is kept, and Launch returns it instead of launching.
//
// A handler also makes the plan for a call: it is then given shapes with no data, and a described
// device, and what it would launch and the workspace that it wants are written down.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/queue.h"

namespace jax_ops {

struct Status {
  std::string message;  // Empty on success.
  bool is_callers_fault = true;
};

// The extent of an axis that only workspace has: `base`, and one more for every `step` elements of
// each axis in `along`. A formula, because jax.export can leave those axes symbolic.
struct Extent {
  char axis;
  int64_t base;
  std::string_view along = "";
  int64_t step = 1;
  bool may_be_less = false;
};

inline Extent UpTo(Extent extent) { return extent.may_be_less = true, extent; }

struct Plan {
  struct Workspace {
    std::string_view name, axes;
    DType type;
  };

  std::vector<PlannedLaunch> launches;
  std::vector<Workspace> workspace;
  std::vector<Extent> extents;
  std::string_view why_xla_is_faster;
};

class Call {
 public:
  struct Buffer {
    std::string_view name;
    void* data;
    DType type;
    std::vector<int64_t> shape;
    bool is_known = false;
  };

  // Absent, an int64, a float64, or of another type.
  using Attribute = std::variant<std::monostate, int64_t, double, std::nullptr_t>;

  struct Contents {
    Queue queue;
    Plan* plan = nullptr;  // Null to run.
    // Core axes that the shapes list first, so that XLA can shard them. Memory order is unchanged.
    // A buffer that lacks one holds copies along it.
    std::string_view hoisted_axes;
    std::vector<Buffer> operands, results;
    std::function<Attribute(std::string_view)> attribute;
  };

  // Stands for the data of every buffer in a plan.
  static inline void* const kNoData = reinterpret_cast<void*>(4096);

  explicit Call(Contents contents);

  bool is_plan() const { return contents_.plan; }
  const Device& device() const { return contents_.queue.device; }

  bool HasInput(std::string_view name) const;
  DType TypeOf(std::string_view input) const;  // kOther if it is missing.
  DType FloatTypeOf(std::string_view input);

  const void* Input(std::string_view name, std::string_view axes, DType type);
  void* Output(std::string_view name, std::string_view axes, DType type);
  // These give null for a buffer that the call leaves out.
  const void* OptionalInput(std::string_view name, std::string_view axes, DType type);
  void* OptionalOutput(std::string_view name, std::string_view axes, DType type);
  // An optional input whose last batch axes may have size 1. Read a full-size buffer first.
  Shared SharedInput(std::string_view name, std::string_view axes, DType type);
  // An optional result with the batch axes of such an input.
  void* SharedOutput(std::string_view name, std::string_view axes, DType type, const Shared& like);

  // Working memory, which a plan reserves if it is `wanted`. The program may have been planned for
  // another GPU or release, or before it was sharded, so what it brings is a capacity. Null if the
  // buffer is not wanted, not there or too small. Read the other buffers first.
  void* Workspace(std::string_view name, std::string_view axes, DType type, bool wanted,
                  std::initializer_list<Extent> extents = {});
  // For a result whose caller may choose an extent.
  void Suggest(Extent extent);
  // For implementation=None. Null leaves the call to the kernels.
  void PreferXla(const char* reason);

  int64_t batch() const { return batch_; }
  // At least 1, even after a failed check, so that it is safe to divide by.
  int64_t extent(char axis) const;
  // An extent that kernels hold in 32 bits.
  int SmallExtent(char axis);

  // An attribute that is added after a release needs a `fallback`, for programs saved before it.
  int64_t Integer(std::string_view name, int64_t least, int64_t most,
                  std::optional<int64_t> fallback = {});
  bool Flag(std::string_view name, std::optional<bool> fallback = {}) {
    return Integer(name, 0, 1, fallback);
  }
  double Real(std::string_view name, std::optional<double> fallback = {});

  void Require(bool condition, std::string_view message);
  bool is_valid() const { return error_.empty(); }

  template <typename Args>
  Status Launch(cudaError_t (*launcher)(const Args&, const Queue&), const Args& args) {
    RefuseUnknownBuffers();
    return error_.empty() ? Explain(launcher(args, contents_.queue)) : Status{error_};
  }

 private:
  static Status Explain(cudaError_t error);
  void Fail(std::string_view name, std::string_view problem);
  void RefuseUnknownBuffers();
  int64_t Evaluate(const Extent& formula) const;
  // Checks all but the batch size, which it returns.
  int64_t CheckCore(Buffer& buffer, std::string_view axes, DType type);
  void* CheckFull(Buffer* buffer, std::string_view axes, DType type);

  Contents contents_;
  std::array<int64_t, 128> extents_{};  // By letter; 0 until first seen.
  int64_t batch_ = 0;
  std::string error_;
};

}  // namespace jax_ops
