// The Python module: picks an instruction set and spreads chunks over threads. It uses no torch
// header and only Python's stable ABI, so one build serves every version of both.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <string_view>

#include "multiply.h"
#include "prepare.h"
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
AVX2 void run_avx2(Arguments... arguments) {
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
  long long row_count, chunk_count;
  long long chunk_lengths[3];  // For each axis: in elements, or else in lines if it is not 0.

  bool counts_lines(const Row& row) const { return row.axis && chunk_lengths[row.axis]; }
  int64_t chunk_length(const Row& row) const {
    return chunk_lengths[counts_lines(row) ? row.axis : 0];
  }
};

// Each chunk's sums have a place of their own, so no total depends on the threads.
void run_chunks(ChunkFunction function, const Work& work, Variant variant, const StepInputs& inputs,
                Sums sums, int threads) {
#pragma omp parallel for schedule(guided) firstprivate(variant) num_threads(threads) \
    if (work.chunk_count > 1)
  for (int64_t chunk = 0; chunk < work.chunk_count; ++chunk) {
    const Row& row = std::partition_point(work.rows, work.rows + work.row_count,
                                          [=](const Row& r) { return r.first_chunk <= chunk; })[-1];
    const int64_t number = chunk - row.first_chunk, begin = number * work.chunk_length(row);
    const int64_t limit = work.counts_lines(row) ? row.lines : row.length;
    variant.axis = Axis(row.axis);
    function({row, variant, number, begin, std::min(begin + work.chunk_length(row), limit)}, inputs,
             sums);
  }
}

// See `Sums` in kernels/work.py.
void add_up(const Work& work, const double* partials, const int64_t* firsts, double* totals) {
  for (const Row* row = work.rows; totals && row < work.rows + work.row_count; ++row) {
    const int64_t chunk = work.chunk_length(*row);
    const int64_t count = work.counts_lines(*row) ? row->lines : (row->length + chunk - 1) / chunk;
    const double *first = partials + firsts[row->parameter], *end = partials + row->sums_at + count;
    totals[row->parameter] = std::accumulate(first, end, 0.0);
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
  Sums sums, totals;
  const int64_t* firsts;
  int weight, grad, master, first, second, formula, code, threads;
  const char* isa;
  if (!PyArg_ParseTuple(
          args, "(O&LLLLL)(iiiiiiiiiiiii)si(O&O&O&O&O&)|(O&O&O&O&O&O&I)", to_pointer, &work.rows,
          &work.row_count, &work.chunk_count, work.chunk_lengths, work.chunk_lengths + 1,
          work.chunk_lengths + 2, &weight, &grad, &master, &first, &second, &formula,
          &variant.stochastic, &variant.tempers_noise, &variant.has_gaps, &code, &variant.rotation,
          &variant.scales_rows, &variant.group_size, &isa, &threads, to_pointer, &sums.first,
          to_pointer, &sums.second, to_pointer, &totals.first, to_pointer, &totals.second,
          to_pointer, &firsts, to_pointer, &inputs.coefficients, to_pointer, &inputs.steps,
          to_pointer, &inputs.inverses, to_pointer, &inputs.weight_squares, to_pointer,
          &inputs.direction_squares, to_pointer, &inputs.average_gains, &inputs.noise_key)) {
    return nullptr;
  }
  variant.weight = Dtype(weight);
  variant.grad = Dtype(grad);
  variant.master = Master(master);
  variant.first = Moment(first);
  variant.second = Moment(second);
  variant.formula = Formula(formula);
  variant.code = Code(code);

  const ChunkFunction function = find_function<Kernel>(isa);
  if (!function) return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", isa);
  Py_BEGIN_ALLOW_THREADS;
  run_chunks(function, work, variant, inputs, sums, threads);
  add_up(work, sums.first, firsts, totals.first);
  add_up(work, sums.second, firsts, totals.second);
  Py_END_ALLOW_THREADS;
  return Py_BuildValue("");
}

PyObject* prepare(PyObject*, PyObject* args) {
  StepTables t;
  Conditioning conditioning;
  const double* squares;
  long long count;
  if (!PyArg_ParseTuple(args, "(O&O&O&O&O&O&)LO&(ddpp)", to_pointer, &t.settings, to_pointer,
                        &t.traits, to_pointer, &t.coefficients, to_pointer, &t.steps, to_pointer,
                        &t.status, to_pointer, &t.squared_norm, &count, to_pointer, &squares,
                        &conditioning.loss_scale, &conditioning.max_norm, &conditioning.guard,
                        &conditioning.has_total)) {
    return nullptr;
  }
  prepare_step(t, count, squares, conditioning);
  return Py_BuildValue("");
}

PyObject* update_blocks(PyObject*, PyObject* args) {
  const BlockRun* runs;
  const Prepared* coefficients;
  BlockVectors vectors;
  long long count;
  int threads;
  if (!PyArg_ParseTuple(args, "(O&O&O&O&O&)Li", to_pointer, &runs, to_pointer, &coefficients,
                        to_pointer, &vectors.lines, to_pointer, &vectors.completed, to_pointer,
                        &vectors.inverses, &count, &threads)) {
    return nullptr;
  }
  Py_BEGIN_ALLOW_THREADS;
#pragma omp parallel for num_threads(threads) if (count > 256)
  for (int64_t i = 0; i < count; ++i) {
    const auto update = runs[i].is_fp64 ? update_run<double> : update_run<float>;
    update(runs[i], coefficients[runs[i].parameter], vectors);
  }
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
    {"measure", launch<Measure>, METH_VARARGS, "Sum the squares of a work table's gradients."},
    {"prepare", prepare, METH_VARARGS, "Find the norm, the skip and the coefficients."},
    {"update_blocks", update_blocks, METH_VARARGS, "Update the second moments of blocks."},
    {"trial", launch<Trial>, METH_VARARGS, "Measure weights and directions, and update nothing."},
    {"update", launch<Update>, METH_VARARGS, "Update every row of a work table in place."},
    {"requantize", launch<Requantize>, METH_VARARGS, "Write the codes of masters."},
    {"multiply", multiply, METH_VARARGS, "Two fp32 matrices, one of them thin."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&definition); }
