// Axes: t queries, s keys, k key heads, g query heads per key head, h and v head sizes,
// x the three parts of a packed array, p splits, b blocks of ids, w the two words of their bounds,
// r tiles of rows, e the words of their sums, d the two words of a denominator, q the three of a
// Reach, m and n the queries and keys of a mask, i and j those of a bias, y and z their blocks,
// o blocks of keys and u words of them, c the pieces of a decode, f the words of a piece or a span.
// Paged: b sequences, a pages, s their size, l columns.

#include <climits>

#include "attention/api.h"
#include "ffi/call.h"

namespace jax_ops {
namespace {

DType ReadFloatType(Call& call, std::string_view name) {
  const DType type = call.FloatTypeOf(name);
  call.Require(type != DType::kFloat64, "the attention kernels do not take float64");
  return type;
}

void CheckHeadSize(Call& call, const AttentionArgs& args, std::string_view name, char width) {
  const int most = kMaxHeadBytes / SizeOf(args.type);
  if (call.extent(width) <= most) return;
  call.Require(false, std::string(name) + " has the head size " +
                          std::to_string(call.extent(width)) + ", and the kernels take up to " +
                          std::to_string(most) + " in this type");
}

HeadArray Describe(Call& call, const AttentionArgs& args, const void* data, char tokens, int group,
                   char width) {
  const int64_t row_bytes = call.extent(width) * SizeOf(args.type);
  call.Require(row_bytes % 16 == 0, "a head must be a multiple of 16 bytes wide");
  call.Require(1.0 * row_bytes * args.kv_heads * group <= INT_MAX,
               "a token must be smaller than 2 GB");
  const int token_bytes = row_bytes * args.kv_heads * group;
  return {const_cast<void*>(data), call.extent(tokens) * token_bytes, token_bytes,
          static_cast<int>(row_bytes)};
}

void Unpack(Call& call, const AttentionArgs& args, const void* qkv, HeadArray& query,
            HeadArray& key, HeadArray& value) {
  query = key = value = Describe(call, args, qkv, 't', 3, 'h');
  if (!qkv) return;
  key.data = static_cast<char*>(query.data) + query.token_bytes / 3;
  value.data = static_cast<char*>(key.data) + query.token_bytes / 3;
}

// It is called `name`, or with an axis for the heads `head_name`.
PairArray ReadPairs(Call& call, const AttentionArgs& args, std::string name, std::string axes,
                    bool is_mask) {
  const char tokens = axes[0], keys = axes[1];
  const bool has_heads = call.HasInput("head_" + name);
  if (has_heads) name = "head_" + name, axes = "kg" + axes;
  if (!call.HasInput(name)) return {};
  const DType type = is_mask ? DType::kBool : ReadFloatType(call, name);
  const Shared whole = call.SharedInput(name, axes, type);
  const int64_t rows = call.extent(tokens), columns = call.extent(keys);
  call.Require((rows == 1 || rows == args.queries) && (columns == 1 || columns == args.keys),
               name + " must broadcast to the queries and the keys");
  return {whole,
          type,
          rows * columns * (has_heads ? args.kv_heads * args.group : 1),
          has_heads ? rows * columns : 0,
          rows > 1 ? columns : 0,
          columns > 1};
}

void ReadGeneralOptions(Call& call, AttentionArgs& args) {
  const auto words = [&](const char* name, const char* axes) {
    return call.Input(name, axes, DType::kInt32);
  };
  if (call.HasInput("key_ranges")) {
    args.key_ranges = static_cast<const Reach*>(words("key_ranges", "tq"));
    args.query_ranges = static_cast<const Reach*>(words("query_ranges", "sq"));
    call.Require(call.extent('q') == 3, "a range must have three words");
    args.mask = ReadPairs(call, args, "mask", "mn", true);
  }
  args.bias = ReadPairs(call, args, "bias", "ij", false);
  if (call.HasInput("dropout_rate")) {
    args.dropout_rate = static_cast<const float*>(call.Input("dropout_rate", "", DType::kFloat32));
    args.row_seeds = static_cast<const uint32_t*>(words("row_seeds", "ktg"));
    args.key_seeds = static_cast<const uint32_t*>(words("key_seeds", "s"));
    args.odd_seeds = call.Flag("odd_seeds", false);
  }
}

// What the forward and the backward have in common.
AttentionArgs ReadProblem(Call& call) {
  AttentionArgs args{};
  const bool packed = call.HasInput("qkv");
  args.type = ReadFloatType(call, packed ? "qkv" : "query");
  if (packed) {
    const void* qkv = call.Input("qkv", "txkh", args.type);
    CheckHeadSize(call, args, "qkv", 'h');
    call.Require(call.extent('x') == 3, "qkv must have 3 parts");
    args.kv_heads = call.SmallExtent('k');
    args.group = 1;
    Unpack(call, args, qkv, args.query, args.key, args.value);
  } else {
    const void* query = call.Input("query", "tkgh", args.type);
    const void* key = call.Input("key", "skh", args.type);
    const void* value = call.Input("value", "skv", args.type);
    CheckHeadSize(call, args, "query", 'h'), CheckHeadSize(call, args, "value", 'v');
    args.kv_heads = call.SmallExtent('k');
    args.group = call.SmallExtent('g');
    args.query = Describe(call, args, query, 't', args.group, 'h');
    args.key = Describe(call, args, key, 's', 1, 'h');
    args.value = Describe(call, args, value, 's', 1, 'v');
  }
  args.queries = call.SmallExtent('t');
  args.keys = call.SmallExtent(packed ? 't' : 's');
  if (call.HasInput("query_ids")) {
    args.query_ids = static_cast<const int32_t*>(call.Input("query_ids", "t", DType::kInt32));
    args.key_ids = static_cast<const int32_t*>(call.Input("key_ids", "s", DType::kInt32));
    call.Require(call.extent('s') == args.keys, "key_ids must have one id for each key");
  }
  const int64_t rows = int64_t{args.queries} * args.group;
  call.Require(rows < (1 << 30) && args.keys < (1 << 30),
               "the keys, and the queries times the group size, must each be fewer than 2^30");
  call.Require(call.batch() * CeilDiv(std::max<int64_t>(rows, args.keys), 16) <= INT_MAX,
               "the batch has more than 2^35 rows");
  args.batch = call.batch();
  args.ReadOptions(call);
  if (!packed) ReadGeneralOptions(call, args);
  if (call.is_valid()) call.PreferXla(WhyXlaIsFaster(args, call.device()));
  return args;
}

HeadArray DescribeOut(Call& call, const AttentionArgs& args, const void* data) {
  const HeadArray out = Describe(call, args, data, 't', args.group, 'v');
  call.Require(call.extent('g') == args.group && out.row_bytes == args.value.row_bytes,
               "out must have the heads of the queries and the width of the values");
  return out;
}

// `read` is Call::OptionalInput or Call::OptionalOutput. What is only partly written comes as
// integers, in which JAX's debugging modes see no NaN.
void ReadDenominators(Call& call, AttentionArgs& args, auto read) {
  const void* const large = (call.*read)("large_denominators", "ktgd", DType::kInt32);
  const void* const data = large ? large : (call.*read)("denominators", "ktgd", DType::kFloat32);
  call.Require(!data || (call.extent('d') == 2 && AreAligned(8, data)),
               "denominators must be aligned pairs");
  call.Require(!large || !args.bias.whole.data, "a bias needs every row's denominator");
  args.denominators = static_cast<Denominator*>(const_cast<void*>(data));
  args.only_large_denominators = large;
}

void TakeWorkspace(Call& call, AttentionArgs& args, bool decodes = false) {
  const AttentionWorkspace wanted = call.is_valid() && !decodes
                                        ? PlanAttentionWorkspace(args, call.device())
                                        : AttentionWorkspace{1};
  args.id_bounds =
      static_cast<IdBounds*>(call.Workspace("id_bounds", "bw", DType::kInt32, wanted.has_id_bounds,
                                            {{'b', 0, "ts", kIdBlockTokens}, {'w', 2}}));
  args.mask_tiles = static_cast<uint32_t*>(
      call.Workspace("mask_tiles", "yz", DType::kInt32, wanted.has_mask_tiles,
                     {{'y', 0, "t", kIdBlockTokens}, {'z', 0, "s", kIdBlockTokens}}));
  args.runs_drawn = static_cast<unsigned*>(call.Workspace(
      "runs_drawn", "", DType::kInt32, wanted.draws_runs && (args.id_bounds || args.mask_tiles)));
  if (args.out_grad.data) {
    const Extent tiles{'r', 0, "t", std::max(args.summed_tile_rows() / args.group, 1)};
    args.tile_sums = call.Workspace("tile_records", "kre", DType::kFloat32, wanted.has_tile_sums,
                                    {tiles, {'e', kTileSumsWords}});
    const bool lists = args.tile_sums && (args.query_ids || args.key_ranges);
    args.visits = call.Workspace("visits", "urw", DType::kInt32, lists,
                                 {{'u', 0, "s", kVisitWordKeys}, tiles, {'w', 2}});
    args.visit_spans = call.Workspace("visit_spans", "of", DType::kInt32, lists,
                                      {{'o', 0, "s", kSummedBlockKeys}, {'f', 4}});
    if (lists && !(args.visits && args.visit_spans)) args.tile_sums = nullptr;
    return;
  }
  const Extent splits = UpTo({'p', wanted.splits});
  args.split_out = static_cast<float*>(
      call.Workspace("split_out", "kptgv", DType::kFloat32, wanted.splits > 1, {splits}));
  args.split_denominators = static_cast<Denominator*>(call.Workspace(
      "split_denominators", "kptgd", DType::kFloat32, args.split_out, {splits, {'d', 2}}));
  args.split_lse = static_cast<float*>(call.Workspace(
      "split_lse", "kptg", DType::kFloat32, args.split_out && !args.split_denominators, {splits}));
  if (args.split_denominators || args.split_lse)
    args.splits = std::min(wanted.splits, call.SmallExtent('p'));
}

// A plan does not see which sequences share the bias, so it asks for what all of them would need.
void TakeBiasWorkspace(Call& call, AttentionArgs& args) {
  const bool has_work = call.is_valid() && args.bias_grad && args.batch > 0;
  const int most = has_work ? CountBiasSplits(args, args.batch, call.device()) : 1;
  const Extent words{'c', has_work ? CeilDiv(most * args.bias.size, args.batch) : 1};
  args.split_bias_grads = static_cast<float*>(
      call.Workspace("split_bias_grads", "c", DType::kFloat32, most > 1, {UpTo(words)}));
  if (!args.split_bias_grads) return;
  args.bias_splits =
      std::clamp<int64_t>(args.batch * call.extent('c') / args.bias_elements(), 1,
                          CountBiasSplits(args, args.bias.whole.repeat, call.device()));
}

// Returns whether the call can decode: a program that was saved without the workspace may have
// brought that of the splits instead.
bool TakeDecodeWorkspace(Call& call, DecodeArgs& args, bool suits) {
  const DecodeWorkspace wanted =
      suits ? PlanDecodeWorkspace(args, call.device()) : DecodeWorkspace{1, 1};
  args.pieces = static_cast<float*>(
      call.Workspace("pieces", "kcf", DType::kFloat32, wanted.teams > 1,
                     {UpTo({'c', CeilDiv(2 * wanted.teams, std::max<int64_t>(call.batch(), 1))}),
                      {'f', wanted.piece_words}}));
  args.teams =
      args.pieces ? std::min<int64_t>(wanted.teams, call.batch() * call.extent('c') / 2) : 1;
  args.key_spans = static_cast<int32_t*>(
      call.Workspace("key_spans", "w", DType::kInt32, args.pieces && args.key_ids, {{'w', 2}}));
  return suits && (args.pieces || wanted.teams == 1);
}

HeadArray ReadPages(Call& call, const DecodeArgs& args, const char* name, char width,
                    int64_t& repeat) {
  const bool is_float8 = args.table.is_float8;
  const Shared pool =
      call.SharedInput(name, std::string("ask") + width, is_float8 ? DType::kFloat8 : args.type);
  repeat = pool.repeat * call.extent('b');
  call.Require(call.extent(width) * SizeOf(args.type) <= kMaxDecodeHeadBytes,
               "the kernel takes paged heads up to 256 in 16 bits, and 128 in float32");
  HeadArray array = Describe(call, args, pool.data, 's', 1, width);
  if (is_float8) array.sequence_bytes /= 2, array.token_bytes /= 2, array.row_bytes /= 2;
  call.Require(array.row_bytes % 16 == 0, "a head must be a multiple of 16 bytes wide");
  array.sequence_bytes *= call.extent('a');
  return array;
}

}  // namespace

Status AttentionForward(Call& call) {
  AttentionArgs args = ReadProblem(call);
  args.out = DescribeOut(call, args, call.Output("out", "tkgv", args.type));
  call.Require(AreAligned(16, args.out.data), "out must be aligned to 16 bytes");
  args.lse = static_cast<float*>(call.OptionalOutput("lse", "ktg", DType::kFloat32));
  ReadDenominators(call, args, &Call::OptionalOutput);
  call.Require(args.lse || !args.denominators, "denominators need lse");
  DecodeArgs decode{args};
  const bool decodes =
      TakeDecodeWorkspace(call, decode, call.is_valid() && SuitsDecode(args, call.device()));
  TakeWorkspace(call, args, decodes);
  return decodes ? call.Launch(LaunchDecode, decode) : call.Launch(LaunchAttentionForward, args);
}

Status PagedAttention(Call& call) {
  DecodeArgs args{};
  PageTable& table = args.table;
  args.type = ReadFloatType(call, "query");
  table.is_float8 = call.TypeOf("key_pages") == DType::kFloat8;
  call.Require(table.is_float8 ? SizeOf(args.type) == 2 : call.TypeOf("key_pages") == args.type,
               "the pages must have the type of query, or be float8 beside a 16-bit one");
  const void* const query = call.Input("query", "btkgh", args.type);
  args.queries = call.SmallExtent('t');
  args.kv_heads = call.SmallExtent('k'), args.group = call.SmallExtent('g');
  args.query = Describe(call, args, query, 't', args.group, 'h');
  args.key = ReadPages(call, args, "key_pages", 'h', table.key_repeat);
  args.value = ReadPages(call, args, "value_pages", 'v', table.value_repeat);
  call.Require(args.key.data && args.value.data, "key_pages and value_pages are both needed");
  table.entries = static_cast<const int32_t*>(call.Input("page_table", "bl", DType::kInt32));
  table.lengths = static_cast<const int32_t*>(call.Input("lengths", "b", DType::kInt32));
  table.columns = call.SmallExtent('l');
  table.pages = call.SmallExtent('a'), table.page_size = call.SmallExtent('s');
  for (auto [name, scale] :
       {std::pair{"key_scale", &table.key_scale}, {"value_scale", &table.value_scale}}) {
    *scale = call.SharedInput(name, "k", DType::kFloat32);
    scale->repeat *= call.extent('b');
  }
  const int64_t sequences = call.batch() * call.extent('b');
  const int64_t rows = int64_t{args.queries} * args.group;
  call.Require(int64_t{std::max(table.columns, table.pages)} * table.page_size < (1 << 30),
               "the pool and the page table must each hold fewer than 2^30 positions");
  call.Require(rows < (1 << 30) && 1.0 * sequences * CeilDiv(rows, 16) <= INT_MAX,
               "the batch has too many rows");
  args.batch = sequences, args.keys = int64_t{table.columns} * table.page_size;
  args.ReadOptions(call, "b");
  args.out = Describe(call, args, call.Output("out", "btkgv", args.type), 't', args.group, 'v');
  call.Require(AreAligned(16, args.out.data), "out must be aligned to 16 bytes");
  args.lse = static_cast<float*>(call.OptionalOutput("lse", "bktg", DType::kFloat32));
  // Also for a long chunk, since a saved program may run on another GPU or with fewer queries.
  TakeDecodeWorkspace(call, args, call.is_valid());
  return call.Launch(LaunchPagedAttention, args);
}

Status AttentionBackward(Call& call) {
  AttentionArgs args = ReadProblem(call);
  const DType type = args.type;
  args.out = DescribeOut(call, args, call.Input("out", "tkgv", type));
  args.out_grad = DescribeOut(call, args, call.Input("out_grad", "tkgv", type));
  args.lse = static_cast<float*>(const_cast<void*>(call.Input("lse", "ktg", DType::kFloat32)));
  ReadDenominators(call, args, &Call::OptionalInput);
  args.lse_grad = static_cast<const float*>(call.OptionalInput("lse_grad", "ktg", DType::kFloat32));
  args.delta = static_cast<float*>(call.Output("delta", "ktg", DType::kFloat32));
  if (call.HasInput("qkv")) {
    Unpack(call, args, call.OptionalOutput("qkv_grad", "txkh", type), args.query_grad,
           args.key_grad, args.value_grad);
  } else {
    args.query_grad =
        Describe(call, args, call.OptionalOutput("query_grad", "tkgh", type), 't', args.group, 'h');
    args.key_grad = Describe(call, args, call.OptionalOutput("key_grad", "skh", type), 's', 1, 'h');
    args.value_grad =
        Describe(call, args, call.OptionalOutput("value_grad", "skv", type), 's', 1, 'v');
  }
  if (args.bias.whole.data) {
    const bool has_heads = call.HasInput("head_bias");
    args.bias_grad = static_cast<float*>(
        call.SharedOutput(has_heads ? "head_bias_grad" : "bias_grad", has_heads ? "kgij" : "ij",
                          DType::kFloat32, args.bias.whole));
    call.Require(!args.bias_grad || call.extent('j') == args.keys,
                 "a bias with a gradient must have every key");
    call.Require(!args.bias_grad || args.denominators, "a bias's gradient needs the denominators");
  }
  call.Require(AreAligned(16, args.query_grad.data, args.key_grad.data, args.value_grad.data),
               "the gradients must be aligned to 16 bytes");
  TakeWorkspace(call, args), TakeBiasWorkspace(call, args);
  return call.Launch(LaunchAttentionBackward, args);
}

}  // namespace jax_ops
