// Flash attention (arXiv:2307.08691) over runs of queries and keys, as one variable-length call on a GPU takes them.
// A vector's lanes are queries, so scores are [keys, queries], and a softmax needs no sum across lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "multiply.h"
#include "simd.h"

namespace mpo {

constexpr int64_t TILE = 64;           // queries, and keys, that are scored at a time
constexpr int64_t HEAD_MULTIPLE = 16;  // of a head's size: the widest vector

struct Span {
  int64_t start, stop;

  int64_t size() const { return stop - start; }
};

struct Run {
  Span queries, keys;
};

// Up to TILE queries of one run, and the keys that they attend to.
struct QueryTile {
  Span queries, keys;

  int64_t blocks() const { return (keys.size() + TILE - 1) / TILE; }
  Span block(int64_t number) const {
    return {keys.start + number * TILE, std::min(keys.start + (number + 1) * TILE, keys.stop)};
  }
};

// Zeroed rows of TILE numbers, aligned to cache lines.
class Scratch {
  struct alignas(64) Row {
    float values[TILE];
  };
  std::vector<Row> rows_;

 public:
  explicit Scratch(int64_t rows) : rows_(rows) {}
  float* data() { return rows_.data()->values; }
  float* operator[](int64_t row) { return rows_[row].values; }
};

struct Attention {
  const float* query;        // [tokens, heads, size]
  const float *key, *value;  // [key_tokens, kv_heads, size]
  std::vector<Run> runs;     // those that have both queries and keys
  int64_t tokens, key_tokens, heads, kv_heads, size;
  float scale;
  bool causal;

  MPO_INLINE int64_t at(int64_t token, int64_t head) const { return (token * heads + head) * size; }
  MPO_INLINE int64_t key_at(int64_t token, int64_t head) const {
    return (token * kv_heads + head / (heads / kv_heads)) * size;
  }

  QueryTile tile_at(const Run& run, int64_t first) const {
    const int64_t stop = std::min(first + TILE, run.queries.stop);
    return {{first, stop}, {run.keys.start, causal ? run.keys.start + stop - run.queries.start : run.keys.stop}};
  }

  // Zeroed room for a run's keys, to be read as [keys, size].
  Scratch like_keys(const Run& run) const { return Scratch(run.keys.size() * size / TILE + 1); }

  // One head of a run's keys or values, for one thread's cache. A token's stride may be a power of 2, which defeats it.
  Scratch packed(const float* from, const Run& run, int64_t head) const {
    Scratch to = like_keys(run);
    for (int64_t j = 0; j < run.keys.size(); ++j)
      std::copy_n(from + key_at(run.keys.start + j, head), size, to.data() + j * size);
    return to;
  }

  // Copies a tile of [tokens, heads, size] to [size, queries], times `factor`.
  MPO_INLINE void transpose(const float* from, Span queries, int64_t head, float factor, Scratch& to) const {
    for (int64_t i = 0; i < queries.size(); ++i)
      for (int64_t d = 0; d < size; ++d) to[d][i] = from[at(queries.start + i, head) + d] * factor;
  }

  template <class V>
  MPO_INLINE void score(Scratch& scaled, Span queries, Span keys, const float* block, Scratch& scores) const {
    const Strided k{block, size, 1};
    Multiply<V, false>{k, {scaled.data(), TILE}, {scores.data(), TILE}, keys.size(), size, width<V>(queries)}();
    if (causal && keys.start == queries.start)
      for (int64_t j = 0; j < keys.size(); ++j) std::fill_n(scores[j], j, -INFINITY);
  }

  template <class V>
  static MPO_INLINE int64_t width(Span queries) {
    return (queries.size() + V::lanes - 1) / V::lanes * V::lanes;
  }
};

// A task is one run of one head.
struct AttentionForward {
  const Attention& in;
  float* out;  // [tokens, heads, size]
  float* lse;  // [heads, tokens] each query's log-sum-exp

  int64_t tasks() const { return in.heads * in.runs.size(); }

  template <class V>
  MPO_INLINE void run(int64_t task) const {
    const Run& run = in.runs[task / in.heads];
    const int64_t head = task % in.heads;
    Scratch key = in.packed(in.key, run, head), value = in.packed(in.value, run, head);
    for (int64_t first = run.queries.start; first < run.queries.stop; first += TILE)
      run_tile<V>(in.tile_at(run, first), head, key.data(), value.data());
  }

  template <class V>
  MPO_INLINE void run_tile(const QueryTile& tile, int64_t head, const float* key, const float* value) const {
    const int64_t size = in.size;
    const int64_t width = Attention::width<V>(tile.queries);
    Scratch scaled(size), scores(TILE), sums(size), peaks(1), masses(1);
    std::fill_n(peaks.data(), TILE, -INFINITY);
    in.transpose(in.query, tile.queries, head, in.scale, scaled);

    for (int64_t number = 0; number < tile.blocks(); ++number) {
      const Span keys = tile.block(number);
      const int64_t from = (keys.start - tile.keys.start) * size;
      in.score<V>(scaled, tile.queries, keys, key + from, scores);
      for (int64_t i = 0; i < width; i += V::lanes) {
        const auto old_peak = V::load(peaks.data() + i);
        auto peak = old_peak;
        for (int64_t j = 0; j < keys.size(); ++j) peak = V::max(peak, V::load(scores[j] + i));
        typename V::Floats mass{};
        for (int64_t j = 0; j < keys.size(); ++j) {
          const auto weight = V::exp(V::load(scores[j] + i) - peak);
          mass += weight;
          V::store(scores[j] + i, weight);
        }
        const auto shrink = V::exp(old_peak - peak);
        V::store(peaks.data() + i, peak);
        V::store(masses.data() + i, V::load(masses.data() + i) * shrink + mass);
        for (int64_t d = 0; d < size; ++d) V::store(sums[d] + i, V::load(sums[d] + i) * shrink);
      }
      const Strided values{value + from, 1, size};
      Multiply<V, true>{values, {scores.data(), TILE}, {sums.data(), TILE}, size, keys.size(), width}();
    }

    for (int64_t i = 0, token = tile.queries.start; token < tile.queries.stop; ++i, ++token) {
      const float inverse = 1 / masses[0][i];
      for (int64_t d = 0; d < size; ++d) out[in.at(token, head) + d] = sums[d][i] * inverse;
      lse[head * in.tokens + token] = peaks[0][i] + std::log(masses[0][i]);
    }
  }
};

// A task is one run of one slot, so that no two threads add to one key's gradient, and the result does not depend on
// them. A slot sums the gradients from consecutive query heads of one key head.
struct AttentionBackward {
  const Attention& in;
  const float *out, *grad;       // [tokens, heads, size]
  const float* lse;              // [heads, tokens]
  float* grad_query;             // [tokens, heads, size]
  float *grad_key, *grad_value;  // [key_tokens, slots, size]
  int64_t slots;

  int64_t tasks() const { return slots * in.runs.size(); }

  template <class V>
  MPO_INLINE void run(int64_t task) const {
    const Run& run = in.runs[task / slots];
    const int64_t slot = task % slots, heads = in.heads / slots, size = in.size;
    Scratch key = in.packed(in.key, run, slot * heads), value = in.packed(in.value, run, slot * heads);
    Scratch for_keys = in.like_keys(run), for_values = in.like_keys(run);
    for (int64_t head = slot * heads; head < (slot + 1) * heads; ++head)
      for (int64_t first = run.queries.start; first < run.queries.stop; first += TILE)
        run_tile<V>(in.tile_at(run, first), head, key.data(), value.data(), for_keys.data(), for_values.data());
    for (int64_t j = 0; j < run.keys.size(); ++j) {
      const int64_t to = ((run.keys.start + j) * slots + slot) * size;
      std::copy_n(for_keys.data() + j * size, size, grad_key + to);
      std::copy_n(for_values.data() + j * size, size, grad_value + to);
    }
  }

  template <class V>
  MPO_INLINE void run_tile(const QueryTile& tile, int64_t head, const float* key, const float* value, float* for_keys,
                           float* for_values) const {
    const int64_t size = in.size, count = tile.queries.size(), width = Attention::width<V>(tile.queries);
    Scratch scaled(size), upstream(size), sums(size), weights(TILE), grad_scores(TILE), log_masses(1), means(1);
    in.transpose(in.query, tile.queries, head, in.scale, scaled);
    in.transpose(grad, tile.queries, head, 1, upstream);
    Scratch query_rows(size), grad_rows(size);  // each read as [queries, size]
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = tile.queries.start + i, at = in.at(token, head);
      typename V::Floats mean{};
      for (int64_t d = 0; d < size; d += V::lanes) {
        mean += V::load(grad + at + d) * V::load(out + at + d);
        V::store(query_rows.data() + i * size + d, V::load(in.query + at + d) * in.scale);
        V::store(grad_rows.data() + i * size + d, V::load(grad + at + d));
      }
      means[0][i] = V::sum(mean), log_masses[0][i] = lse[head * in.tokens + token];
    }

    for (int64_t number = 0; number < tile.blocks(); ++number) {
      const Span keys = tile.block(number);
      const int64_t length = keys.size(), to = (keys.start - tile.keys.start) * size;
      in.score<V>(scaled, tile.queries, keys, key + to, weights);
      Multiply<V, false>{{value + to, size, 1}, {upstream.data(), TILE}, {grad_scores.data(), TILE}, length, size, width}();
      for (int64_t j = 0; j < length; ++j) {
        for (int64_t i = 0; i < width; i += V::lanes) {
          const auto weight = V::exp(V::load(weights[j] + i) - V::load(log_masses.data() + i));
          V::store(weights[j] + i, weight);
          V::store(grad_scores[j] + i, weight * (V::load(grad_scores[j] + i) - V::load(means.data() + i)));
        }
      }
      Multiply<V, true>{{weights.data(), TILE, 1}, {grad_rows.data(), size}, {for_values + to, size}, length, count, size}();
      Multiply<V, true>{{grad_scores.data(), TILE, 1}, {query_rows.data(), size}, {for_keys + to, size}, length, count, size}();
      Multiply<V, true>{{key + to, 1, size}, {grad_scores.data(), TILE}, {sums.data(), TILE}, size, length, width}();
    }

    for (int64_t i = 0; i < count; ++i)
      for (int64_t d = 0; d < size; ++d) grad_query[in.at(tile.queries.start + i, head) + d] = sums[d][i] * in.scale;
  }
};

}  // namespace mpo
