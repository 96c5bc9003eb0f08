// megatron_mpo.kernels._cpu: checks each kernel's arguments, and runs it.
// Tensors arrive as NumPy views, so the module does not depend on torch's version.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "attention.h"
#include "compare.h"
#include "delta_net.h"
#include "dispatch.h"
#include "elementwise.h"
#include "head.h"

namespace py = pybind11;

namespace mpo {
namespace {

using Floats = py::array_t<float, py::array::c_style>;
using Indices = py::array_t<int64_t, py::array::c_style>;
using Runs = std::vector<std::array<int64_t, 2>>;  // each one's numbers of queries and of keys

void expect_shape(const py::array& array, const std::vector<py::ssize_t>& shape, const std::string& name) {
  if (std::vector<py::ssize_t>(array.shape(), array.shape() + array.ndim()) != shape)
    throw py::value_error(name + " has the wrong shape");
}

std::pair<int64_t, int64_t> matrix_shape(const py::array& matrix) {
  if (matrix.ndim() != 2) throw py::value_error("a matrix must have two dimensions");
  return {matrix.shape(0), matrix.shape(1)};
}

std::pair<int64_t, int64_t> tile_shape(const py::array& logits, const py::array& labels, const py::array& stats) {
  const auto [rows, columns] = matrix_shape(logits);
  expect_shape(labels, {rows}, "labels");
  expect_shape(stats, {4, rows}, "stats");
  return {rows, columns};
}

void fold(const Runner& run, Floats logits, Indices labels, Floats stats, int64_t first_column) {
  const auto [rows, columns] = tile_shape(logits, labels, stats);
  run(FoldRow{logits.data(), labels.data(), stats.mutable_data(), rows, columns, first_column});
}

void gradient(const Runner& run, Floats logits, Indices labels, Floats stats, Floats upstream, int64_t first_column) {
  const auto [rows, columns] = tile_shape(logits, labels, stats);
  expect_shape(upstream, {rows}, "upstream");
  run(GradientRow{logits.mutable_data(), labels.data(), stats.data(), upstream.data(), rows, columns, first_column});
}

void compare(const Runner& run, Floats student, Floats teacher, Floats stats, Floats sums, int kind, float share) {
  const auto [rows, columns] = matrix_shape(student);
  expect_shape(teacher, {rows, columns}, "teacher");
  expect_shape(stats, {2, 4, rows}, "stats");
  expect_shape(sums, {2, rows}, "sums");
  if (kind < 0 || kind > int(Kind::jensen_shannon)) throw py::value_error("there is no such divergence");
  run(CompareRow{student.mutable_data(), teacher.mutable_data(), stats.data(), sums.mutable_data(), rows, columns,
                 Kind(kind), share});
}

void blend(const Runner& run, Floats q, Floats pull, Indices labels, Floats scales, int64_t first_column) {
  const auto [rows, columns] = matrix_shape(q);
  expect_shape(pull, {rows, columns}, "pull");
  expect_shape(labels, {rows}, "labels");
  expect_shape(scales, {3, rows}, "scales");
  run(BlendRow{q.mutable_data(), pull.data(), labels.data(), scales.data(), rows, columns, first_column});
}

Attention describe(const Floats& query, const Floats& key, const Floats& value, const Runs& runs, float scale,
                   bool causal) {
  const int64_t tokens = query.shape(0), heads = query.shape(1), size = query.shape(2);
  const int64_t key_tokens = key.shape(0), kv_heads = key.shape(1);
  expect_shape(query, {tokens, heads, size}, "query");
  for (const auto& each : {key, value}) expect_shape(each, {key_tokens, kv_heads, size}, "key or value");
  if (!kv_heads || heads % kv_heads || !size || size % HEAD_MULTIPLE)
    throw py::value_error("the heads have the wrong number or size");
  Attention in{query.data(), key.data(), value.data(), {}, tokens, key_tokens, heads, kv_heads, size, scale, causal};
  int64_t start = 0, key_start = 0;
  for (const auto& [queries, keys] : runs) {
    if (queries < 0 || keys < 0 || (causal && queries != keys))
      throw py::value_error("a run's lengths must not be negative, and under a causal mask they must be equal");
    if (queries && keys) in.runs.push_back({{start, start + queries}, {key_start, key_start + keys}});
    start += queries, key_start += keys;
  }
  if (start != tokens || key_start != key_tokens) throw py::value_error("the runs must cover the tokens");
  return in;
}

void attention(const Runner& run, Floats query, Floats key, Floats value, Floats out, Floats lse,
               const Runs& runs, float scale, bool causal) {
  const Attention in = describe(query, key, value, runs, scale, causal);
  expect_shape(out, {in.tokens, in.heads, in.size}, "out");
  expect_shape(lse, {in.heads, in.tokens}, "lse");
  run(AttentionForward{in, out.mutable_data(), lse.mutable_data()});
}

void attention_backward(const Runner& run, Floats query, Floats key, Floats value, Floats out, Floats lse, Floats grad,
                        Floats grad_query, Floats grad_key, Floats grad_value, const Runs& runs, float scale,
                        bool causal) {
  const Attention in = describe(query, key, value, runs, scale, causal);
  for (const auto& each : {out, grad, grad_query}) expect_shape(each, {in.tokens, in.heads, in.size}, "out or grad");
  const int64_t slots = grad_key.shape(1);
  if (slots != in.heads && slots != in.kv_heads) throw py::value_error("a key's grad has the wrong number of heads");
  for (const auto& each : {grad_key, grad_value}) expect_shape(each, {in.key_tokens, slots, in.size}, "a key's grad");
  expect_shape(lse, {in.heads, in.tokens}, "lse");
  run(AttentionBackward{in, out.data(), grad.data(), lse.data(), grad_query.mutable_data(), grad_key.mutable_data(),
                        grad_value.mutable_data(), slots});
}

void norm(const Runner& run, Floats hidden, Floats weight, Floats out, Floats scales, float epsilon) {
  const auto [rows, columns] = matrix_shape(hidden);
  expect_shape(weight, {columns}, "weight");
  expect_shape(out, {rows, columns}, "out");
  expect_shape(scales, {rows}, "scales");
  run(Norm{hidden.data(), weight.data(), out.mutable_data(), scales.mutable_data(), rows, columns, epsilon});
}

void norm_backward(const Runner& run, Floats grad, Floats hidden, Floats weight, Floats scales, Floats grad_hidden,
                   Floats grad_weight) {
  const auto [rows, columns] = matrix_shape(hidden);
  const int64_t parts = grad_weight.shape(0);
  expect_shape(grad, {rows, columns}, "grad");
  expect_shape(weight, {columns}, "weight");
  expect_shape(scales, {rows}, "scales");
  expect_shape(grad_hidden, {rows, columns}, "grad_hidden");
  expect_shape(grad_weight, {parts, columns}, "grad_weight");
  run(NormBackward{grad.data(), hidden.data(), weight.data(), scales.data(), grad_hidden.mutable_data(),
                   grad_weight.mutable_data(), rows, columns, parts});
}

void rope(const Runner& run, py::array_t<float> from, Floats cos, Floats sin, Floats to, float direction) {
  const auto [tokens, half] = matrix_shape(cos);
  const int64_t heads = from.shape(1), width = sizeof(float);
  expect_shape(sin, {tokens, half}, "sin");
  expect_shape(from, {tokens, heads, 2 * half}, "heads");
  expect_shape(to, {tokens, heads, 2 * half}, "out");
  if (from.size() && from.strides(2) != width) throw py::value_error("each head must be contiguous");
  run(Rope{from.data(), cos.data(), sin.data(), to.mutable_data(), tokens, heads, half, from.strides(0) / width,
           from.strides(1) / width, direction});
}

void swiglu(const Runner& run, Floats gate_and_up, std::optional<Floats> grad, Floats out) {
  const auto [rows, both] = matrix_shape(gate_and_up);
  if (both % 2) throw py::value_error("gate_and_up must have an even number of columns");
  if (grad) expect_shape(*grad, {rows, both / 2}, "grad");
  expect_shape(out, {rows, grad ? both : both / 2}, "out");
  run(SwiGlu{gate_and_up.data(), grad ? grad->data() : nullptr, out.mutable_data(), rows, both / 2});
}

void gelu(const Runner& run, Floats hidden, std::optional<Floats> grad, Floats out) {
  const auto [rows, columns] = matrix_shape(hidden);
  if (grad) expect_shape(*grad, {rows, columns}, "grad");
  expect_shape(out, {rows, columns}, "out");
  run(Gelu{hidden.data(), grad ? grad->data() : nullptr, out.mutable_data(), rows, columns});
}

void convolution(const Runner& run, py::array_t<float> rows, Floats taps, Indices windows, std::optional<Floats> grad,
                 Floats out, std::optional<Floats> grad_taps) {
  const auto [tokens, channels] = matrix_shape(rows);
  const int64_t width = taps.shape(0), size = sizeof(float);
  expect_shape(taps, {width, channels}, "taps");
  expect_shape(windows, {tokens, width}, "windows");
  expect_shape(out, {tokens, channels}, "out");
  if (grad) expect_shape(*grad, {tokens, channels}, "grad");
  if (grad) expect_shape(grad_taps.value(), {width, channels}, "grad_taps");
  if (rows.size() && rows.strides(1) != size) throw py::value_error("each row must be contiguous");
  if (windows.size() && *std::max_element(windows.data(), windows.data() + windows.size()) >= tokens)
    throw py::value_error("a window must lie within the rows");
  run(Convolution{{rows.data(), rows.strides(0) / size}, taps.data(), windows.data(), grad ? grad->data() : nullptr,
                  out.mutable_data(), grad ? grad_taps->mutable_data() : nullptr, tokens, channels, width});
}

// The arrays in `like_value` and `like_initial` must have those shapes too.
DeltaRule describe(const Floats& query, const Floats& key, const Floats& value, const Floats& decay, const Floats& beta,
                   const Floats& initial, const Indices& bounds, std::vector<Floats> like_value,
                   std::vector<Floats> like_initial) {
  const int64_t tokens = value.shape(0), heads = value.shape(1), value_size = value.shape(2);
  const int64_t runs = initial.shape(0), key_heads = key.shape(1), key_size = key.shape(2);
  like_value.push_back(value);
  like_initial.push_back(initial);
  for (const auto& each : {query, key}) expect_shape(each, {tokens, key_heads, key_size}, "query or key");
  for (const auto& each : {decay, beta}) expect_shape(each, {tokens, heads}, "decay or beta");
  for (const auto& each : like_value) expect_shape(each, {tokens, heads, value_size}, "an array like value");
  for (const auto& each : like_initial) expect_shape(each, {runs, heads, key_size, value_size}, "a state");
  expect_shape(bounds, {runs + 1}, "bounds");
  if (!key_heads || heads % key_heads) throw py::value_error("the heads have the wrong number");
  if (bounds.at(0) || bounds.at(runs) != tokens || !std::is_sorted(bounds.data(), bounds.data() + runs + 1))
    throw py::value_error("the runs must cover the tokens");
  return {query.data(), key.data(), value.data(), decay.data(), beta.data(), initial.data(),
          bounds.data(), runs, key_heads, heads, key_size, value_size};
}

void delta_rule(const Runner& run, Floats query, Floats key, Floats value, Floats decay, Floats beta, Floats initial,
                Indices bounds, Floats errors, Floats out, Floats final) {
  const DeltaRule in = describe(query, key, value, decay, beta, initial, bounds, {errors, out}, {final});
  run(DeltaForward{in, out.mutable_data(), errors.mutable_data(), final.mutable_data()});
}

void delta_rule_backward(const Runner& run, Floats query, Floats key, Floats value, Floats decay, Floats beta,
                         Floats initial, Indices bounds, Floats errors, Floats grad, Floats grad_final,
                         Floats grad_query, Floats grad_key, Floats grad_value, Floats grad_g, Floats grad_beta,
                         Floats grad_initial) {
  const DeltaRule in =
      describe(query, key, value, decay, beta, initial, bounds, {errors, grad, grad_value}, {grad_final, grad_initial});
  const int64_t tokens = value.shape(0);
  for (const auto& each : {grad_query, grad_key}) expect_shape(each, {tokens, in.heads, in.key_size}, "a key's grad");
  for (const auto& each : {grad_g, grad_beta}) expect_shape(each, {tokens, in.heads}, "grad_g or grad_beta");
  run(DeltaBackward{in, errors.data(), grad.data(), grad_final.data(), grad_query.mutable_data(),
                    grad_key.mutable_data(), grad_value.mutable_data(), grad_g.mutable_data(), grad_beta.mutable_data(),
                    grad_initial.mutable_data()});
}

// Defines a method whose arguments are never converted: that would copy an array, and lose what is written to it.
template <class... Arguments>
void define(py::class_<Runner>& runner, const char* name, void (*kernel)(const Runner&, Arguments...)) {
  runner.def(name, kernel, py::arg().noconvert(std::is_base_of_v<py::array, Arguments>)...);
}

}  // namespace
}  // namespace mpo

PYBIND11_MODULE(_cpu, module) {
  module.def("instruction_sets", &mpo::instruction_sets, "Those that this processor runs, widest first.");
  py::class_<mpo::Runner> runner(module, "Runner");
  runner.def(py::init<std::string, int>(), py::arg("instruction_set"), py::arg("threads"));
  mpo::define(runner, "fold", mpo::fold);
  mpo::define(runner, "gradient", mpo::gradient);
  mpo::define(runner, "compare", mpo::compare);
  mpo::define(runner, "blend", mpo::blend);
  mpo::define(runner, "attention", mpo::attention);
  mpo::define(runner, "attention_backward", mpo::attention_backward);
  mpo::define(runner, "norm", mpo::norm);
  mpo::define(runner, "norm_backward", mpo::norm_backward);
  mpo::define(runner, "rope", mpo::rope);
  mpo::define(runner, "swiglu", mpo::swiglu);
  mpo::define(runner, "gelu", mpo::gelu);
  mpo::define(runner, "convolution", mpo::convolution);
  mpo::define(runner, "delta_rule", mpo::delta_rule);
  mpo::define(runner, "delta_rule_backward", mpo::delta_rule_backward);
}
