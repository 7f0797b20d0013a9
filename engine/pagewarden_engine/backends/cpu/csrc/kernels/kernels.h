// What one instruction set provides. Kernels trust their arguments and run on one thread; the
// code that calls them checks, plans and allocates.
//
// This header is compiled with every set's flags, so it defines no function: the linker would keep
// one copy for all, which might use instructions that the processor lacks.
#pragma once

#include <cstdint>

namespace pagewarden {

using Index = std::int64_t;
using Half = std::uint16_t;  // the bits of an IEEE float16

constexpr Index kMaxLanes = 16;   // floats in the widest vector
constexpr Index kInputStep = 16;  // a matrix's inputs are padded with zeros to a multiple of this
constexpr Index kStreams = 8;     // places in memory that a float matrix is read from at once
constexpr Index kStreamInputs = kInputStep / kStreams;

constexpr Index kBlock = 32;       // inputs of a row that are rounded to int8 with one scale
constexpr Index kPieceBlocks = 8;  // blocks of a panel that are unpacked at once

constexpr Index kMaxHeadDim = 512;
constexpr Index kKeyTile = 128;  // positions that share one softmax maximum
constexpr Index kKeyGroup = 16;  // positions whose keys the fast path loads side by side

constexpr Index kTileWidth = 16;    // floats in a row of a state's tile, or of a factor's strip
constexpr Index kMaxTaps = 16;      // of a recurrent layer's convolution
constexpr Index kStateTokens = 32;  // that pass over a state's tile while it is in L1

constexpr Index kDrawTile = 256;  // a draw finds a tile of ids, then one within it

enum class NumberType { bfloat16, float16, float32, float8, codes };
enum class Activation { none, silu, gelu, sigmoid, clamped_silu };

// How a quantized matrix's numbers give its weights. checkpoint/weight.py has the formula.
struct Coding {
  NumberType scale_type;
  int bits;  // of a stored code
  int zero;  // a level is a code, or its entry in the table, less this
  bool has_table;
  std::uint8_t table[16];
  Index block, group;  // inputs that share a step, and a scale
};

// A panel is two vectors wide. They hold 2 * lanes consecutive outputs or, if gated, the gate and
// up weights of `lanes` outputs.
//
// Floats are dealt to several streams, because a core reads distant streams faster than one. They
// are [kStreams, panels, padded_inputs / kStreams, 2 * lanes], dealt kStreamInputs at a time. In
// bfloat16 those two inputs share a lane, so a shift widens the first and a mask the second.
//
// Codes are [panels, padded_inputs / kBlock] blocks, read in order beside their factors.
// A block is `bits` pairs of vectors, whose lanes each hold bits of the codes of one
// output. kernels/codes.h says which.
struct PackedMatrix {
  NumberType type;
  bool gated;
  Index inputs, padded_inputs, outputs, panels;
  Index stream_stride;  // in bytes
  const std::uint8_t* weights;
  const float* bias;  // [panels, 2 * lanes], or null

  Coding coding;
  const std::uint8_t *scales, *min_scales;  // [panels, groups, 2 * lanes], or null
  const std::int8_t *steps, *min_steps;     // [panels, padded_inputs / block, 2 * lanes], or null
  const std::int32_t* order;                // the input of each column, or null
};

// A block of a row, rounded to int8. The sums are of each run of coding.block levels.
struct RowBlock {
  std::int8_t levels[kBlock];
  float scale;
  std::int32_t starts[2];  // a sum times -zero, from which the dot product with codes starts
  float sums[2];           // a sum times -scale, which multiplies a minimum
};

// Some rows times one panel.
struct Product {
  const void* packed_rows;  // from pack_rows, or the first row's blocks from round_row
  Index piece_stride;       // between a row's pieces, in RowBlocks
  Index rows;
  Index panel;
  Activation activation;  // of the gate: the panel's first vector, or else all of it against `out`
  float* out;
  Index out_stride;
  float* sums;  // scratch, [rows, 2 * lanes]
};

struct FloatProducts {
  void (*pack_rows)(const PackedMatrix&, const float* const* x, Index rows, float* packed);
  void (*multiply)(const PackedMatrix&, const Product&);
};

struct IntegerProducts {
  Index tile_rows;
  void (*round_row)(const PackedMatrix&, const float* x, RowBlock* blocks, Index piece_stride);
  void (*multiply)(const PackedMatrix&, const Product&);
  void (*read_output)(const PackedMatrix&, Index output, float* weights);
};

// One of the two matrices of an adapter's update, as [strips, inputs, kTileWidth].
struct Factor {
  NumberType type;
  Index inputs, outputs;
  const std::uint8_t* weights;
};

// One layer's attention. A page of one KV head is a series of runs of `run` slots, each holding
// keys as [head_dim, run] and then values as [run, head_dim]. In int8, the keys' and then the
// values' bfloat16 scales follow, one for each slot.
struct AttentionLayer {
  Index heads, kv_heads, head_dim;
  Index window;  // a query sees itself and the window - 1 keys before it
  float scale;
  float score_cap;            // or 0
  const float* sinks;         // [heads], or null
  Index pairs;                // of dimensions that RoPE turns
  const float *cos, *sin;     // [positions, pairs]
  const float* query_scales;  // [positions], or null
  Index row_heads;            // heads + 2 * kv_heads, or only heads if it stores nothing
  const float* qkv;           // [tokens, row_heads, head_dim]
  float* out;                 // [tokens, heads, head_dim]
  Half* pool;                 // this layer's part of page 0
  Index page_stride, page_size, run;
  Index slot_size;  // in Halves
  bool int8;
};

// Consecutive tokens of one span.
struct Tokens {
  const std::int32_t* pages;
  Index row, position, count;
};

// The query heads of some tokens that share one KV head: one query row for each token and head.
struct Queries {
  Tokens tokens;
  Index kv_head;
};

// A query row's softmax over some keys, before the division by `sum`.
struct alignas(64) Partial {
  float max, sum;
  alignas(64) float values[kMaxHeadDim];
};

// All that attention keeps for one query row.
struct QueryRow {
  float query[kMaxHeadDim];
  float scores[kKeyTile];
  Partial tile, total;
  Index hidden, visible;  // it attends to the present tile's keys from `hidden` up to `visible`
};

struct AttentionScratch {
  float* widened;  // [2, kKeyTile, kMaxHeadDim]
  QueryRow* rows;
};

// The sizes of a Gated DeltaNet layer. model/backend.py has its arithmetic.
struct DeltaRule {
  Index key_heads, value_heads, key_dim, value_dim, taps;
};

// One such layer. protocol/cache_layout.py says what its tiles hold.
struct DeltaLayer {
  DeltaRule rule;
  Index channels;
  const float* convolution;          // [taps, channels]
  const float *rates, *step_biases;  // [value_heads]
  const float* gain;                 // [value_dim]
  float eps;
  const float* rows;  // [tokens, row_width]: q, k, v, z, b and a
  Index row_width;
  float* out;  // [tokens, value_heads, value_dim]
  float* pool;
  Index page_stride, tile_stride, tiles_per_page, first_tile;
};

// Consecutive tokens, and the pages of the states before and after them, which may be the same.
struct Transition {
  const std::int32_t* before;  // null at a sequence's start
  const std::int32_t* after;
  Index row, count;
};

// As a row of doubles.
struct DrawSettings {
  double temperature, top_k, top_p, min_p;
  double for_tile, for_token;  // uniform in [0, 1)
};

struct RowChecks {
  float sum, peak;
};

// A log-probability is logit - peak - log_sum.
struct Normalizers {
  float peak, log_sum;
};

struct Kernels {
  Index lanes;
  Index tile_rows;  // rows that fit in registers beside one panel

  FloatProducts products;
  void (*read_output)(const PackedMatrix&, Index output, float* weights);
  // With no levels, they are -127 to 127, as the codes 1 to 255.
  void (*round_weights)(const float* weights, Index count, const float* levels, std::uint8_t* codes,
                        float* scales);

  void (*add_norm)(float* residual, const float* update, const float* weight, float eps,
                   Index width, float* out);
  // These three change `values` in place. With `one_gate`, gates[0] serves them all.
  void (*add)(float* values, float scale, const float* update, float update_scale, Index count);
  void (*gate)(const float* gates, bool one_gate, Activation, float* values, Index count);
  void (*soft_cap)(float cap, float* values, Index count);

  // Adds each row's product with the factor to its row of `out`.
  void (*add_product)(const Factor&, const float* const* x, float* const* out, Index rows);

  // For one key head and its value heads, and at most kStateTokens tokens. The scratch holds, for
  // each token, a query, a key and a value padded to whole tiles.
  void (*recur)(const DeltaLayer&, const Transition&, Index key_head, float* scratch);

  void (*write_cache)(const AttentionLayer&, const Tokens&);
  void (*attend)(const AttentionLayer&, const Queries&, const AttentionScratch&);
  // attend in two stages, with the same bits. Partials are [key tiles in view, query rows].
  void (*attend_tile)(const AttentionLayer&, const Queries&, Index tile, const AttentionScratch&,
                      Partial* partials);
  void (*merge_tiles)(const AttentionLayer&, const Queries&, Partial* partials);

  // The scratch holds two rows, each padded to whole tiles.
  Index (*draw)(const float* scores, const float* ceilings, Index count, const DrawSettings&,
                float* scratch, RowChecks&);
  Normalizers (*normalizers)(const float* logits, Index count, float* scratch);
};

extern const Kernels portable_kernels, neon_kernels, avx2_kernels, avx512_kernels;
extern const IntegerProducts portable_products, neon_products, neon_dot_products, avx2_products,
    avx2_vnni_products, avx512_products, avx512_vnni_products, avx512_amx_products;
extern const FloatProducts avx512_bfloat16_products;

}  // namespace pagewarden
