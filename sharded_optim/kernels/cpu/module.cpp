// The Python module: picks an instruction set and spreads chunks over threads. It uses no torch
// header and only Python's stable ABI, so one build serves every version of both.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <new>
#include <numeric>
#include <string_view>
#include <vector>

#include "adam.h"

namespace {

using ChunkFunction = double (*)(const Chunk&, const StepInputs&);

template <typename Kernel>
double run_baseline(const Chunk& chunk, const StepInputs& inputs) {
  return Kernel::template run<Isa::kBaseline>(chunk, inputs);
}

#ifdef __x86_64__
template <typename Kernel>
__attribute__((target("avx2,f16c"))) double run_avx2(const Chunk& chunk,
                                                     const StepInputs& inputs) {
  return Kernel::template run<Isa::kAvx2>(chunk, inputs);
}

template <typename Kernel>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c"))) double run_avx512(
    const Chunk& chunk, const StepInputs& inputs) {
  return Kernel::template run<Isa::kAvx512>(chunk, inputs);
}
#endif

// Null if this processor lacks the instruction set.
template <typename Kernel>
ChunkFunction find_function(std::string_view isa) {
#ifdef __x86_64__
  if (isa == "avx512" && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return run_avx512<Kernel>;
  }
  if (isa == "avx2" && __builtin_cpu_supports("avx2")) return run_avx2<Kernel>;
#endif
  return isa == "baseline" ? run_baseline<Kernel> : nullptr;
}

struct Work {
  const Row* rows;
  long long row_count, chunk_count, chunk_length;
};

// Each chunk's result has a place of its own, so the total does not depend on the threads.
void run_chunks(ChunkFunction function, const Work& work, const Variant& variant,
                const StepInputs& inputs, int threads, double* results) {
#pragma omp parallel for schedule(guided) num_threads(threads) if (work.chunk_count > 1)
  for (int64_t chunk = 0; chunk < work.chunk_count; ++chunk) {
    const Row& row = std::partition_point(work.rows, work.rows + work.row_count,
                                          [=](const Row& r) { return r.first_chunk <= chunk; })[-1];
    const int64_t begin = (chunk - row.first_chunk) * work.chunk_length;
    const int64_t end = std::min<int64_t>(begin + work.chunk_length, row.length);
    results[chunk] = function({row, variant, begin, end}, inputs);
  }
}

template <typename Kernel>
PyObject* launch(PyObject*, PyObject* args) {
  Work work;
  Variant variant;
  StepInputs inputs{};
  unsigned long long table, coefficients = 0, steps = 0;
  int weight, grad, master, first, second, threads;
  const char* isa;
  if (!PyArg_ParseTuple(args, "(KLLL)(iiiiiii)si|(KKdIp)", &table, &work.row_count,
                        &work.chunk_count, &work.chunk_length, &weight, &grad, &master, &first,
                        &second, &variant.amsgrad, &variant.stochastic, &isa, &threads,
                        &coefficients, &steps, &inputs.grad_factor, &inputs.noise_key,
                        &inputs.measure)) {
    return nullptr;
  }
  work.rows = reinterpret_cast<const Row*>(table);
  variant.weight = Dtype(weight);
  variant.grad = Dtype(grad);
  variant.master = Master(master);
  variant.first = Moment(first);
  variant.second = Moment(second);
  inputs.coefficients = reinterpret_cast<const double*>(coefficients);
  inputs.steps = reinterpret_cast<const int64_t*>(steps);

  const ChunkFunction function = find_function<Kernel>(isa);
  if (!function) return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", isa);
  std::vector<double> results;
  try {
    results.resize(work.chunk_count);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  Py_BEGIN_ALLOW_THREADS;
  run_chunks(function, work, variant, inputs, threads, results.data());
  Py_END_ALLOW_THREADS;
  return PyFloat_FromDouble(std::accumulate(results.begin(), results.end(), 0.0));
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  if (find_function<Adam>("avx512")) return Py_BuildValue("[sss]", "avx512", "avx2", "baseline");
  if (find_function<Adam>("avx2")) return Py_BuildValue("[ss]", "avx2", "baseline");
  return Py_BuildValue("[s]", "baseline");
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those this processor runs, best first."},
    {"sum_of_squares", launch<SumOfSquares>, METH_VARARGS, "Of a work table's gradients."},
    {"adam", launch<Adam>, METH_VARARGS, "Update every row of a work table in place."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&definition); }
