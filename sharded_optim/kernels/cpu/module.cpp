// The Python module: picks an instruction set and spreads chunks over threads. It uses no torch
// header and only Python's stable ABI, so one build serves every version of both.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <string_view>

#include "multiply.h"
#include "requantize.h"
#include "squares.h"
#include "trial.h"
#include "update.h"

namespace {

using ChunkFunction = void (*)(const Chunk&, const StepInputs&, Sums);

template <typename Kernel, typename... Arguments>
void run_baseline(Arguments... arguments) {
  Kernel::template run<Isa::kBaseline>(arguments...);
}

#ifdef __x86_64__
template <typename Kernel, typename... Arguments>
__attribute__((target("avx2,f16c,fma"))) void run_avx2(Arguments... arguments) {
  Kernel::template run<Isa::kAvx2>(arguments...);
}

template <typename Kernel, typename... Arguments>
AVX512 void run_avx512(Arguments... arguments) {
  Kernel::template run<Isa::kAvx512>(arguments...);
}
#endif

// Null if this processor lacks the instruction set.
template <typename Kernel, typename Function = ChunkFunction>
Function find_function(std::string_view isa) {
#ifdef __x86_64__
  if (isa == "avx512" && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return run_avx512<Kernel>;
  }
  if (isa == "avx2" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return run_avx2<Kernel>;
  }
#endif
  if (isa == "baseline") return run_baseline<Kernel>;
  return nullptr;
}

struct Work {
  const Row* rows;
  long long row_count, chunk_count, chunk_length;
  bool by_lines;
};

// Each chunk's sums have a place of their own, so no total depends on the threads.
void run_chunks(ChunkFunction function, const Work& work, const Variant& variant,
                const StepInputs& inputs, Sums sums, int threads) {
#pragma omp parallel for schedule(guided) num_threads(threads) if (work.chunk_count > 1)
  for (int64_t chunk = 0; chunk < work.chunk_count; ++chunk) {
    const Row& row = std::partition_point(work.rows, work.rows + work.row_count,
                                          [=](const Row& r) { return r.first_chunk <= chunk; })[-1];
    const int64_t number = chunk - row.first_chunk, begin = number * work.chunk_length;
    const int64_t limit = work.by_lines ? row.lines : row.length;
    function({row, variant, number, begin, std::min<int64_t>(begin + work.chunk_length, limit)},
             inputs, sums);
  }
}

// Python hands over addresses as integers.
int to_pointer(PyObject* number, void* pointer) {
  void* address = PyLong_AsVoidPtr(number);
  std::memcpy(pointer, &address, sizeof(address));
  return !PyErr_Occurred();
}

template <typename Kernel>
PyObject* launch(PyObject*, PyObject* args) {
  Work work{};
  Variant variant;
  StepInputs inputs{};
  Sums sums;
  int weight, grad, master, first, second, formula, axis, code, threads;
  const char* isa;
  if (!PyArg_ParseTuple(args, "(O&LLL)(iiiiiiiiiiiii)si(O&O&)|(O&O&O&I)", to_pointer, &work.rows,
                        &work.row_count, &work.chunk_count, &work.chunk_length, &weight, &grad,
                        &master, &first, &second, &formula, &variant.stochastic,
                        &variant.tempers_noise, &axis, &variant.has_gaps, &code,
                        &variant.rotation, &variant.scales_rows, &isa, &threads, to_pointer,
                        &sums.first, to_pointer, &sums.second, to_pointer,
                        &inputs.coefficients, to_pointer, &inputs.steps, to_pointer,
                        &inputs.inverses, &inputs.noise_key)) {
    return nullptr;
  }
  work.by_lines = std::is_same_v<Kernel, LineSquares>;
  variant.weight = Dtype(weight);
  variant.grad = Dtype(grad);
  variant.master = Master(master);
  variant.first = Moment(first);
  variant.second = Moment(second);
  variant.formula = Formula(formula);
  variant.axis = Axis(axis);
  variant.code = Code(code);

  const ChunkFunction function = find_function<Kernel>(isa);
  if (!function) return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", isa);
  Py_BEGIN_ALLOW_THREADS;
  run_chunks(function, work, variant, inputs, sums, threads);
  Py_END_ALLOW_THREADS;
  return Py_BuildValue("");
}

PyObject* multiply(PyObject*, PyObject* args) {
  Product p;
  const char* isa;
  int threads;
  if (!PyArg_ParseTuple(args, "(O&O&O&)(LLL)(LLLL)psi", to_pointer, &p.out, to_pointer, &p.left,
                        to_pointer, &p.right, &p.rows, &p.depth, &p.columns, &p.out_pitch,
                        &p.left_pitch, &p.left_step, &p.right_pitch, &p.adds, &isa, &threads)) {
    return nullptr;
  }
  const auto function = find_function<Multiply, void (*)(Product, int64_t, int64_t)>(isa);
  if (!function) return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", isa);
  Py_BEGIN_ALLOW_THREADS;
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t row = 0; row < p.rows; row += kPanelRows) {
    for (int64_t column = 0; column < p.columns; column += kPanelColumns) function(p, row, column);
  }
  Py_END_ALLOW_THREADS;
  return Py_BuildValue("");
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  if (find_function<Update>("avx512")) return Py_BuildValue("[sss]", "avx512", "avx2", "baseline");
  if (find_function<Update>("avx2")) return Py_BuildValue("[ss]", "avx2", "baseline");
  return Py_BuildValue("[s]", "baseline");
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those this processor runs, best first."},
    {"chunk_squares", launch<ChunkSquares>, METH_VARARGS, "Of a work table's gradients."},
    {"line_squares", launch<LineSquares>, METH_VARARGS, "Of each row or column of them."},
    {"trial", launch<Trial>, METH_VARARGS, "Measure weights and directions, and update nothing."},
    {"update", launch<Update>, METH_VARARGS, "Update every row of a work table in place."},
    {"requantize", launch<Requantize>, METH_VARARGS, "Write the codes of masters."},
    {"multiply", multiply, METH_VARARGS, "Two fp32 matrices, one of them thin."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&definition); }
