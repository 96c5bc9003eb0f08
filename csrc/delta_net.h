// The gated delta net's convolution and recurrence. The recurrence goes token by token: with a slice of the state in
// the first-level cache, that takes fewer operations than the chunked form.
#pragma once

#include <algorithm>
#include <vector>

#include "elementwise.h"
#include "multiply.h"

namespace mpo {

// SiLU of a causal convolution or, given `grad`, its gradients. A task is a range of channels, over all tokens.
struct Convolution {
  static constexpr int64_t CHANNELS = 512;
  Rows<const float> rows;  // [tokens, channels]
  const float* taps;       // [width, channels]
  const int64_t* windows;  // [tokens, width] the row for each tap, or -1
  const float* grad;       // [tokens, channels]
  float* out;              // [tokens, channels] the result, or the gradient of `rows`, which is zero at first
  float* grad_taps;        // [width, channels], zero at first
  int64_t tokens, channels, width;

  int64_t tasks() const { return (channels + CHANNELS - 1) / CHANNELS; }

  template <class V>
  MPO_INLINE void run(int64_t task) const {
    const int64_t first = task * CHANNELS, count = std::min(CHANNELS, channels - first);
    for (int64_t token = 0; token < tokens; ++token) along_row<V>(*this, count, first, token);
  }

  template <class V>
  MPO_INLINE void step(int64_t i, int64_t n, int64_t first, int64_t token) const {
    const int64_t* window = windows + token * width;
    typename V::Floats sum{};
    i += first;
    for (int64_t tap = 0; tap < width; ++tap)
      if (window[tap] >= 0) sum += V::load(rows[window[tap]] + i, n) * V::load(taps + tap * channels + i, n);
    const auto gate = V::sigmoid(sum);
    if (!grad) return V::store(out + token * channels + i, sum * gate, n);
    const auto pull = V::load(grad + token * channels + i, n) * gate * (1.0f + sum * (1.0f - gate));
    for (int64_t tap = 0; tap < width; ++tap) {
      if (window[tap] < 0) continue;
      float *to_row = out + window[tap] * channels + i, *to_tap = grad_taps + tap * channels + i;
      V::store(to_row, V::load(to_row, n) + pull * V::load(taps + tap * channels + i, n), n);
      V::store(to_tap, V::load(to_tap, n) + pull * V::load(rows[window[tap]] + i, n), n);
    }
  }
};

// Some columns of a matrix M. In the recurrence, no column of a state depends on another.
template <class V>
struct Slice {
  static constexpr int VECTORS = 4, COLUMNS = VECTORS * V::lanes;
  struct alignas(64) Line {
    float at[COLUMNS];
  };
  std::vector<Line> lines;
  int64_t first, count;  // of its columns

  MPO_INLINE Slice(Strided matrix, int64_t rows, int64_t columns, int64_t first)
      : lines(rows), first(first), count(std::min<int64_t>(COLUMNS, columns - first)) {
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t i = 0; i < count; ++i)
        lines[row].at[i] = matrix.data[row * matrix.row_stride + (first + i) * matrix.column_stride];
  }

  // Its columns of a whole row, times `scale`.
  MPO_INLINE Line part(const float* row, float scale = 1) const {
    Line line{};
    for (int64_t i = 0; i < count; ++i) line.at[i] = scale * row[first + i];
    return line;
  }

  MPO_INLINE void write(float* row, const Line& line) const { std::copy_n(line.at, count, row + first); }

  MPO_INLINE void write_all(Rows<float> matrix) const {
    for (size_t row = 0; row < lines.size(); ++row) write(matrix[row], lines[row]);
  }

  // With `Update`, M becomes decay M + x y'. With `Read`, it then returns M'z.
  template <bool Update, bool Read>
  MPO_INLINE Line sweep(float decay, const float* x, const Line& y, const float* z) {
    typename V::Floats sums[VECTORS] = {}, right[VECTORS];
    MPO_UNROLL for (int j = 0; j < VECTORS; ++j) right[j] = V::load(y.at + j * V::lanes);
    Line* line = lines.data();
    for (int64_t row = 0, rows = lines.size(); row < rows; ++row, ++line) {
      const float left = Update ? x[row] : 0, weight = Read ? z[row] : 0;
      MPO_UNROLL for (int j = 0; j < VECTORS; ++j) {
        auto entries = V::load(line->at + j * V::lanes);
        if (Update) V::store(line->at + j * V::lanes, entries = decay * entries + left * right[j]);
        if (Read) sums[j] += weight * entries;
      }
    }
    Line result;
    MPO_UNROLL for (int j = 0; j < VECTORS; ++j) V::store(result.at + j * V::lanes, sums[j]);
    return result;
  }

  MPO_INLINE Line read(const float* z) { return sweep<false, true>(1, nullptr, Line{}, z); }
  MPO_INLINE void update(float decay, const float* x, const Line& y) { sweep<true, false>(decay, x, y, nullptr); }
  MPO_INLINE Line update_and_read(float decay, const float* x, const Line& y, const float* z) {
    return sweep<true, true>(decay, x, y, z);
  }
};

// The inputs of the gated delta rule. A task is one value head of one run.
struct DeltaRule {
  const float *query, *key;   // [tokens, key heads, key size], already scaled
  const float* value;         // [tokens, heads, value size]
  const float *decay, *beta;  // [tokens, heads]
  const float* initial;       // [runs, heads, key size, value size]
  const int64_t* bounds;      // [runs + 1]
  int64_t runs, key_heads, heads, key_size, value_size;

  // A task's tokens, and its offsets into the arrays.
  struct Place {
    const DeltaRule& in;
    int64_t run, head, start = in.bounds[run], stop = in.bounds[run + 1];

    int64_t state() const { return (run * in.heads + head) * in.key_size * in.value_size; }
    int64_t scalar(int64_t token) const { return token * in.heads + head; }
    int64_t value(int64_t token) const { return scalar(token) * in.value_size; }
    int64_t key(int64_t token) const { return (token * in.key_heads + head * in.key_heads / in.heads) * in.key_size; }
  };

  Place place(int64_t task) const { return {*this, task % runs, task / runs}; }  // so that threads get equal work
};

struct DeltaForward {
  DeltaRule in;
  float *out, *errors;  // like `value`. An error is the value less what the decayed state predicts for the key
  float* final;         // like `initial`

  int64_t tasks() const { return in.runs * in.heads; }

  template <class V>
  MPO_INLINE void run(int64_t task) const {
    const auto at = in.place(task);
    for (int64_t first = 0; first < in.value_size; first += Slice<V>::COLUMNS) {
      Slice<V> state({in.initial + at.state(), in.value_size, 1}, in.key_size, in.value_size, first);
      for (int64_t token = at.start; token < at.stop; ++token) {
        const float decay = in.decay[at.scalar(token)], *key = in.key + at.key(token);
        auto error = state.part(in.value + at.value(token));
        const auto predicted = state.read(key);
        for (int i = 0; i < state.COLUMNS; ++i) error.at[i] -= decay * predicted.at[i];
        state.write(errors + at.value(token), error);
        const auto update = state.part(errors + at.value(token), in.beta[at.scalar(token)]);
        state.write(out + at.value(token), state.update_and_read(decay, key, update, in.query + at.key(token)));
      }
      state.write_all({final + at.state(), in.value_size});
    }
  }
};

// No state is kept from the forward pass. Sums over a state's columns come from sweeps of its transpose.
struct DeltaBackward {
  static constexpr int64_t SPAN = 32;  // tokens between those at which g's gradient is computed afresh
  DeltaRule in;
  const float *errors, *grad, *grad_final;
  float *grad_query, *grad_key;  // [tokens, heads, key size], for the caller to sum over each group
  float *grad_value, *grad_g, *grad_beta, *grad_initial;

  int64_t tasks() const { return in.runs * in.heads; }

  template <class V>
  MPO_INLINE void run(int64_t task) const {
    const auto at = in.place(task);
    std::vector<double> anchors((at.stop - at.start + SPAN - 1) / SPAN);
    through_values<V>(at);
    for (int64_t first = 0; first < in.key_size; first += Slice<V>::COLUMNS) through_keys<V>(at, first, anchors);
    // From one token to the one before, g's gradient changes by q . dq - v . dv.
    double total = 0;
    for (int64_t token = at.stop - 1; token >= at.start; --token) {
      if (ends_span(at, token)) total = anchors[(token - at.start) / SPAN];
      const Dot of_query{in.query + at.key(token), grad_query + at.scalar(token) * in.key_size, nullptr};
      const Dot of_value{in.value + at.value(token), grad_value + at.value(token), nullptr};
      total += of_query.over<V>(in.key_size) - of_value.over<V>(in.value_size);
      grad_g[at.scalar(token)] = total;
    }
  }

  static MPO_INLINE bool ends_span(const DeltaRule::Place& at, int64_t token) {
    return token == at.stop - 1 || (token - at.start) % SPAN == SPAN - 1;
  }

  // The state's gradient goes back through the run, and gives those of the values and of beta.
  template <class V>
  MPO_INLINE void through_values(const DeltaRule::Place& at) const {
    for (int64_t first = 0; first < in.value_size; first += Slice<V>::COLUMNS) {
      Slice<V> pull({grad_final + at.state(), in.value_size, 1}, in.key_size, in.value_size, first);
      for (int64_t token = at.stop - 1; token >= at.start; --token) {
        const float decay = in.decay[at.scalar(token)], *key = in.key + at.key(token);
        auto line = pull.update_and_read(1, in.query + at.key(token), pull.part(grad + at.value(token)), key);
        const float own = Dot{line.at, errors + at.value(token) + first, nullptr}.over<V>(pull.count);
        grad_beta[at.scalar(token)] = first ? grad_beta[at.scalar(token)] + own : own;
        for (float& each : line.at) each *= in.beta[at.scalar(token)];
        pull.write(grad_value + at.value(token), line);
        pull.update(decay, key, pull.part(grad_value + at.value(token), -decay));
      }
      pull.write_all({grad_initial + at.state(), in.value_size});
    }
  }

  // The transposed state goes forward again, and its gradient back. An anchor is their inner product at a span's end.
  template <class V>
  MPO_INLINE void through_keys(const DeltaRule::Place& at, int64_t first, std::vector<double>& anchors) const {
    Slice<V> state({in.initial + at.state(), 1, in.value_size}, in.value_size, in.key_size, first);
    std::vector<decltype(state.lines)> kept;
    for (int64_t token = at.start; token < at.stop; ++token) {
      const int64_t own = at.scalar(token);
      state.write(grad_key + own * in.key_size, state.read(grad_value + at.value(token)));
      const auto key = state.part(in.key + at.key(token), in.beta[own]);
      state.write(grad_query + own * in.key_size,
                  state.update_and_read(in.decay[own], errors + at.value(token), key, grad + at.value(token)));
      if (ends_span(at, token)) kept.push_back(state.lines);
    }
    Slice<V> pull({grad_final + at.state(), 1, in.value_size}, in.value_size, in.key_size, first);
    for (int64_t token = at.stop - 1; token >= at.start; --token) {
      const int64_t own = at.scalar(token), span = (token - at.start) / SPAN;
      if (ends_span(at, token))
        for (int64_t row = 0; row < in.value_size; ++row)
          anchors[span] += Dot{pull.lines[row].at, kept[span][row].at, nullptr}.over<V>(pull.COLUMNS);
      const auto query = pull.part(in.query + at.key(token));
      const auto as_writer = pull.update_and_read(1, grad + at.value(token), query, errors + at.value(token));
      auto line = pull.part(grad_key + own * in.key_size, -in.decay[own]);
      for (int i = 0; i < pull.COLUMNS; ++i) line.at[i] += in.beta[own] * as_writer.at[i];
      pull.write(grad_key + own * in.key_size, line);
      pull.update(in.decay[own], grad_value + at.value(token), pull.part(in.key + at.key(token), -in.decay[own]));
    }
  }
};

}  // namespace mpo
