// The forward pass as data, and what each instruction set provides to run it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "sampler_state.h"
#include "thread_pool.h"

constexpr int kBlockSize = 16;  // Tokens in a KV block.

// A matrix is packed in panels of 16 outputs: [panel][input pair][output] words, each holding the
// bf16 weights of two neighbouring inputs, or the int8 weights of four. Outputs are padded to whole
// bands of two panels.
constexpr int kPanel = 16;
constexpr int kBand = 2 * kPanel;
constexpr int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

enum OpKind : int32_t {
  kEmbed,
  kRotations,
  kAddNorm,
  kLinear,
  kGatedLinear,
  kRopeAndStore,
  kAttention,
  kKeepLogitRows,
  kQuantize,
};

// Activations, one row for each token. Columns past `width` are zero up to a multiple of kBand.
// Rows that feed a product hold the instruction set's Operand type in place of floats.
struct Buffer {
  float* data;
  int32_t width, stride;

  float* row(int index) const { return data + size_t(index) * stride; }
};

// Mirrored in library.py, and filled in by recorder.py.
struct Op {
  OpKind kind;
  int32_t logit_rows_only;
  Buffer input, extra, output;  // `extra` is the residual or the rotations.
  const uint32_t* matrix;
  const float* scales;  // One for each output of an int8 matrix. Null for a bf16 one.
  const float* vector;  // Bias, norm weights or frequencies. Null if there are none.
  uint32_t* kv;         // This layer's [kv head][keys, values][block] panels.
  int32_t heads, kv_heads, head_dim, blocks, window;
  float scalar;  // Epsilon, or the scale of the rotations or of the attention scores.
};

// Neighbouring tokens of one sequence that lie in one KV block.
struct Segment {
  int32_t row, count, position;
  const int32_t* blocks;
};

struct Batch {
  std::vector<int32_t> tokens, positions, logit_rows;
  std::vector<Segment> segments;
};

struct Kernels {
  void (*run)(const Op&, const Batch&, ThreadPool&);
  void (*sample_row)(const float* logits, int size, sampler::Slot&, const sampler::Row&,
                     const uint32_t* mask, sampler::Scratch&, sampler::Record&);
};

extern const Kernels kPortableKernels, kEmulatedAvx512Kernels, kAvx2Kernels, kAvx512Kernels;

// Compiles what lies between the two for an instruction set. Everything shared between sets, the
// standard library included, is declared above and so stays runnable on any CPU.
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 16)
