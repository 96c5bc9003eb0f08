// Runs a kernel's tasks over threads, in an instruction set chosen at run time.
// A kernel has `tasks()`, and `run<V>(task)` for vectors of type V.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <vector>

#include "simd.h"

namespace mpo {

template <class Kernel>
void baseline(const Kernel& kernel, int64_t task) {
  kernel.template run<Simd<4>>(task);
}

#ifdef __x86_64__
template <class Kernel>
__attribute__((target("avx2,fma"))) void avx2(const Kernel& kernel, int64_t task) {
  kernel.template run<Simd<8>>(task);
}

template <class Kernel>
__attribute__((target("avx512f,avx512dq"))) void avx512(const Kernel& kernel, int64_t task) {
  kernel.template run<Simd<16>>(task);
}
#endif

inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) sets.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

struct Runner {
  std::string instruction_set;
  int threads;

  template <class Kernel>
  void operator()(const Kernel& kernel) const {
    const auto sets = instruction_sets();
    if (std::find(sets.begin(), sets.end(), instruction_set) == sets.end())
      throw pybind11::value_error("this processor cannot run " + instruction_set);
    auto run = baseline<Kernel>;
#ifdef __x86_64__
    if (instruction_set == "avx2") run = avx2<Kernel>;
    if (instruction_set == "avx512") run = avx512<Kernel>;
#endif
    const int64_t tasks = kernel.tasks();
    pybind11::gil_scoped_release unlocked;
    // Many tasks are equal rows, and each thread gets one span of them. Few may differ in size, and are dealt singly.
    const int64_t workers = std::max(threads, 1), chunk = tasks < 128 * workers ? 1 : (tasks + workers - 1) / workers;
#pragma omp parallel for num_threads(workers) schedule(dynamic, chunk)
    for (int64_t task = 0; task < tasks; ++task) run(kernel, task);
  }
};

}  // namespace mpo
