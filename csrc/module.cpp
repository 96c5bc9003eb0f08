// megatron_mpo.kernels._cpu: runs a row kernel over threads, in an instruction set chosen at run time.
// Tensors arrive as NumPy views, so the module does not depend on torch's version.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "compare.h"
#include "head.h"

namespace py = pybind11;

namespace mpo {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class Kernel>
void baseline(const Kernel& kernel, int64_t row) {
  kernel.template run<Simd<4>>(row);
}

#ifdef __x86_64__
template <class Kernel>
__attribute__((target("avx2,fma"))) void avx2(const Kernel& kernel, int64_t row) {
  kernel.template run<Simd<8>>(row);
}

template <class Kernel>
__attribute__((target("avx512f,avx512dq"))) void avx512(const Kernel& kernel, int64_t row) {
  kernel.template run<Simd<16>>(row);
}
#endif

std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) sets.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

template <class Kernel>
void for_each_row(const Kernel& kernel, const std::string& instruction_set, int threads) {
  const auto sets = instruction_sets();
  if (std::find(sets.begin(), sets.end(), instruction_set) == sets.end())
    throw py::value_error("this processor cannot run " + instruction_set);
  auto run = baseline<Kernel>;
#ifdef __x86_64__
  if (instruction_set == "avx2") run = avx2<Kernel>;
  if (instruction_set == "avx512") run = avx512<Kernel>;
#endif
  py::gil_scoped_release unlocked;
#pragma omp parallel for num_threads(std::max(threads, 1)) schedule(static)
  for (int64_t row = 0; row < kernel.rows; ++row) run(kernel, row);
}

void expect_shape(const py::array& array, const std::vector<py::ssize_t>& shape, const std::string& name) {
  if (std::vector<py::ssize_t>(array.shape(), array.shape() + array.ndim()) != shape)
    throw py::value_error(name + " has the wrong shape");
}

std::pair<int64_t, int64_t> tile_shape(const py::array& logits, const py::array& labels, const py::array& stats) {
  const int64_t rows = logits.shape(0), columns = logits.shape(1);
  expect_shape(logits, {rows, columns}, "logits");
  expect_shape(labels, {rows}, "labels");
  expect_shape(stats, {4, rows}, "stats");
  return {rows, columns};
}

void fold(Array<float> logits, Array<int64_t> labels, Array<float> stats, int64_t first_column,
          const std::string& instruction_set, int threads) {
  const auto [rows, columns] = tile_shape(logits, labels, stats);
  for_each_row(FoldRow{logits.data(), labels.data(), stats.mutable_data(), rows, columns, first_column},
               instruction_set, threads);
}

void gradient(Array<float> logits, Array<int64_t> labels, Array<float> stats, Array<float> upstream,
              int64_t first_column, const std::string& instruction_set, int threads) {
  const auto [rows, columns] = tile_shape(logits, labels, stats);
  expect_shape(upstream, {rows}, "upstream");
  for_each_row(
      GradientRow{logits.mutable_data(), labels.data(), stats.data(), upstream.data(), rows, columns, first_column},
      instruction_set, threads);
}

void compare(Array<float> student, Array<float> teacher, Array<float> stats, Array<float> sums, int kind, float share,
             const std::string& instruction_set, int threads) {
  const int64_t rows = student.shape(0), columns = student.shape(1);
  expect_shape(student, {rows, columns}, "student");
  expect_shape(teacher, {rows, columns}, "teacher");
  expect_shape(stats, {2, 4, rows}, "stats");
  expect_shape(sums, {2, rows}, "sums");
  if (kind < 0 || kind > int(Kind::jensen_shannon)) throw py::value_error("there is no such divergence");
  for_each_row(CompareRow{student.mutable_data(), teacher.mutable_data(), stats.data(), sums.mutable_data(), rows,
                          columns, Kind(kind), share},
               instruction_set, threads);
}

void blend(Array<float> q, Array<float> pull, Array<int64_t> labels, Array<float> scales, int64_t first_column,
           const std::string& instruction_set, int threads) {
  const int64_t rows = q.shape(0), columns = q.shape(1);
  expect_shape(q, {rows, columns}, "q");
  expect_shape(pull, {rows, columns}, "pull");
  expect_shape(labels, {rows}, "labels");
  expect_shape(scales, {3, rows}, "scales");
  for_each_row(BlendRow{q.mutable_data(), pull.data(), labels.data(), scales.data(), rows, columns, first_column},
               instruction_set, threads);
}

}  // namespace
}  // namespace mpo

PYBIND11_MODULE(_cpu, module) {
  // A converted argument would be a copy, and what the kernel wrote to it would be lost.
  const auto view = [](const char* name) { return py::arg(name).noconvert(); };
  module.def("instruction_sets", &mpo::instruction_sets, "Those that this processor runs, widest first.");
  module.def("fold", &mpo::fold, view("logits"), view("labels"), view("stats"), py::arg("first_column"),
             py::arg("instruction_set"), py::arg("threads"));
  module.def("gradient", &mpo::gradient, view("logits"), view("labels"), view("stats"), view("upstream"),
             py::arg("first_column"), py::arg("instruction_set"), py::arg("threads"));
  module.def("compare", &mpo::compare, view("student"), view("teacher"), view("stats"), view("sums"), py::arg("kind"),
             py::arg("share"), py::arg("instruction_set"), py::arg("threads"));
  module.def("blend", &mpo::blend, view("q"), view("pull"), view("labels"), view("scales"), py::arg("first_column"),
             py::arg("instruction_set"), py::arg("threads"));
}
