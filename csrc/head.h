// The fused head's forward and backward kernels, for one row of a tile of logits.
// kernels/head_tiles.py is the reference implementation, and defines `stats`.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace mpo {

// Merges a row into its running softmax statistics.
struct FoldRow {
  const float* logits;    // [rows, columns]
  const int64_t* labels;  // [rows], indices into the whole vocabulary
  float* stats;           // [4, rows]: peak, mass, squared mass, label's logit
  int64_t rows, columns, first_column;

  int64_t tasks() const { return rows; }

  template <class V>
  MPO_INLINE void run(int64_t row) const {
    const float* z = logits + row * columns;
    const int64_t whole = columns - columns % V::lanes;
    const auto tail = V::load(z + whole, columns - whole, -INFINITY);
    float &peak = stats[row], &mass = stats[rows + row], &squares = stats[2 * rows + row];

    auto best = V::max(V::splat(peak), tail);
    for (int64_t i = 0; i < whole; i += V::lanes) best = V::max(best, V::load(z + i));
    const float new_peak = V::largest(best);

    const double shrink = std::exp(double(peak) - new_peak);
    const auto last = V::exp(tail - new_peak);
    double new_mass = mass * shrink + V::sum(last);
    double new_squares = squares * shrink * shrink + V::sum(last * last);
    constexpr int64_t stretch = 64 * V::lanes;  // keeps float sums short, so their error does not grow with the row
    for (int64_t start = 0; start < whole; start += stretch) {
      typename V::Floats some{}, some_squares{};
      for (int64_t i = start, end = std::min(start + stretch, whole); i < end; i += V::lanes) {
        const auto e = V::exp(V::load(z + i) - new_peak);
        some += e;
        some_squares += e * e;
      }
      new_mass += V::sum(some);
      new_squares += V::sum(some_squares);
    }
    peak = new_peak, mass = new_mass, squares = new_squares;

    const int64_t label = labels[row] - first_column;
    if (0 <= label && label < columns) stats[3 * rows + row] = z[label];
  }
};

// Overwrites a row of logits with their gradient.
struct GradientRow {
  float* logits;          // [rows, columns]
  const int64_t* labels;  // [rows]
  const float* stats;     // [4, rows], over the whole vocabulary
  const float* upstream;  // [rows], gradient of the log-prob
  int64_t rows, columns, first_column;

  int64_t tasks() const { return rows; }

  template <class V>
  MPO_INLINE void run(int64_t row) const {
    float* z = logits + row * columns;
    const int64_t whole = columns - columns % V::lanes, rest = columns - whole;
    const float peak = stats[row], scale = -upstream[row] / stats[rows + row];

    for (int64_t i = 0; i < whole; i += V::lanes) V::store(z + i, V::exp(V::load(z + i) - peak) * scale);
    V::store(z + whole, V::exp(V::load(z + whole, rest, peak) - peak) * scale, rest);

    const int64_t label = labels[row] - first_column;
    if (0 <= label && label < columns) z[label] += upstream[row];
  }
};

}  // namespace mpo
