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
constexpr Index kStreams = 8;     // places in memory that a matrix is read from at once
constexpr Index kStreamInputs = kInputStep / kStreams;
constexpr Index kScaleGroup = 32;  // consecutive int8 weights of an output that share a scale

constexpr Index kMaxHeadDim = 256;
constexpr Index kKeyTile = 128;  // positions that share one softmax maximum
constexpr Index kKeyGroup = 16;  // positions whose keys the fast path loads side by side

constexpr Index kDrawTile = 256;  // a draw finds a tile of ids, then one within it

enum class WeightType { bfloat16, float16, float32, int8 };

// Weights as [kStreams, panels, padded_inputs / kStreams, 2 * lanes]. Inputs are dealt to the
// streams kStreamInputs at a time, because a core reads several distant streams faster than one.
//
// A panel's two vectors hold 2 * lanes consecutive outputs or, if gated, the gate and up weights of
// `lanes` outputs. In bfloat16 the two are interleaved, so that a shift widens the first and a mask
// the second. An int8 weight stands for its product with a bfloat16 scale, which is exact.
struct PackedMatrix {
  WeightType type;
  bool gated;
  Index inputs, padded_inputs, outputs, panels;
  Index stream_stride;  // in weights
  const void* weights;
  const std::uint16_t* scales;  // int8 only: [panels, scale groups, 2 * lanes], interleaved
  const float* bias;            // [panels, 2 * lanes], or null
};

// Some rows times one panel.
struct Product {
  const float* packed_rows;  // from pack_rows
  Index rows;
  Index panel;
  bool gelu;    // or else SiLU, for a gated matrix
  float* out;   // [rows, outputs]
  float* sums;  // scratch, [rows, 2 * lanes]
};

// One layer's attention. A page of one KV head is a series of runs of `run` slots, each holding
// keys as [head_dim, run] and then values as [run, head_dim].
struct AttentionLayer {
  Index heads, kv_heads, head_dim;
  Index window;  // a query sees itself and the window - 1 keys before it
  float scale;
  const float *cos, *sin;  // [positions, head_dim / 2]
  const float* qkv;        // [tokens, heads + 2 * kv_heads, head_dim]
  float* out;              // [tokens, heads, head_dim]
  Half* pool;              // this layer's part of page 0
  Index page_stride, page_size, run;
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
  const char* name;
  Index lanes;
  Index tile_rows;  // rows that fit in registers beside one panel

  void (*pack_rows)(const PackedMatrix&, const float* x, Index rows, float* packed);
  void (*multiply)(const PackedMatrix&, const Product&);
  void (*read_output)(const PackedMatrix&, Index output, float* weights);

  void (*add_norm)(float* residual, const float* update, const float* weight, float eps,
                   Index width, float* out);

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

}  // namespace pagewarden
