// fastproto._cpu: the Python face of the CPU kernels.
//
// It uses Python's limited API and no header or symbol of PyTorch, so one binary serves every version of both.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <new>
#include <stdexcept>

#if defined(__linux__)
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(FASTPROTO_X86)
#include <cpuid.h>
#endif

#include "runtime/schedule.h"

namespace fastproto {

Extensions real_extensions, imitated_extensions;

bool may_use_amx() {
#if defined(FASTPROTO_AMX)
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool is_allowed = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return is_allowed;
#else
  return false;
#endif
}

namespace {

struct InstructionSet {
  const char* name;
  const Library* library;
  bool (*supported)();
};

// Slowest first.
const InstructionSet INSTRUCTION_SETS[] = {
    {"portable", &portable::LIBRARY, [] { return true; }},
#if defined(FASTPROTO_X86)
    // Every CPU with AVX2 and FMA also has F16C.
    {"avx2", &avx2::LIBRARY, [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }},
    {"avx512", &avx512::LIBRARY,
     [] {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
     }},
#endif
};

// Intel's cores have the bfloat16 instruction too, but there it is slower than float32.
Extensions extensions_of_cpu() {
#if defined(FASTPROTO_X86)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_vnni = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx >> 11 & 1);
#if defined(FASTPROTO_AMX)
  const bool has_amx = has_vnni && (edx >> 22 & 1) && (edx >> 24 & 1);  // for bfloat16, and its tiles
#else
  const bool has_amx = false;
#endif
  const bool has_bfloat16 = eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
  return {has_vnni, has_bfloat16 && __builtin_cpu_is("amd"), has_amx};
#else
  return {};
#endif
}

ParallelFor parallel_for = nullptr;
PyObject* dtype_codes = nullptr;
PyObject *DATA_PTR, *DTYPE, *SHAPE, *STRIDE;

struct PythonError {};

// Owns a new reference.
struct Object {
  PyObject* object;
  explicit Object(PyObject* object) : object(object) {
    if (!object) throw PythonError();
  }
  Object(const Object&) = delete;
  ~Object() { Py_DECREF(object); }
  operator PyObject*() const { return object; }
};

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

void describe(PyObject* object, Tensor& tensor) {
  tensor.data = nullptr;
  tensor.dtype = DType::F32;
  tensor.dims = 0;
  if (object == Py_None) return;
  const Object shape(PyObject_GetAttr(object, SHAPE)), stride(PyObject_CallMethodObjArgs(object, STRIDE, nullptr));
  tensor.data = static_cast<char*>(PyLong_AsVoidPtr(Object(PyObject_CallMethodObjArgs(object, DATA_PTR, nullptr))));
  tensor.dtype = DType(PyLong_AsLong(Object(PyObject_GetItem(dtype_codes, Object(PyObject_GetAttr(object, DTYPE))))));
  tensor.dims = int(PyTuple_Size(shape));
  if (!tensor.data) throw std::invalid_argument("an operand has no memory");
  if (tensor.dims > MAX_DIMS) throw std::invalid_argument("an operand has more than 64 dimensions");
  for (int i = 0; i < tensor.dims; ++i) {
    tensor.size[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
    tensor.stride[i] = PyLong_AsLongLong(PyTuple_GetItem(stride, i));
  }
  if (PyErr_Occurred()) throw PythonError();
}

// Writing a fresh output is bound by page faults, and huge pages take 512 times fewer.
void ask_for_huge_pages([[maybe_unused]] const Tensor& output) {
#if defined(MADV_HUGEPAGE)
  constexpr Index PAGE = 2 << 20;
  Index span = 0;
  for (int i = 0; i < output.dims; ++i) span += (output.size[i] - 1) * output.stride[i] * size_of(output.dtype);
  const Index address = reinterpret_cast<intptr_t>(output.data), first = round_up(address, PAGE);
  if (span >= 2 * PAGE) madvise(reinterpret_cast<void*>(first), (address + span - first) / PAGE * PAGE, MADV_HUGEPAGE);
#endif
}

template <bool PLAN_ONLY>
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    if (count < 4 || count > 4 + MAX_OPERANDS || !dtype_codes) throw std::invalid_argument("wrong call of run()");
    const size_t set = PyLong_AsSize_t(args[0]), index = PyLong_AsSize_t(args[1]);
    const int threads = int(PyLong_AsLong(args[2]));
    const double scalar = PyFloat_AsDouble(args[3]);
    if (PyErr_Occurred()) return nullptr;
    if (set >= sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS || !INSTRUCTION_SETS[set].supported()) {
      throw std::invalid_argument("this CPU lacks that instruction set");
    }
    const Library& library = *INSTRUCTION_SETS[set].library;
    if (index >= size_t(library.count)) throw std::invalid_argument("no such kernel");

    Tensor tensors[MAX_OPERANDS];
    for (int i = 4; i < count; ++i) describe(args[i], tensors[i - 4]);
    const Problem problem(library, library.kernels[index], tensors, int(count - 4), scalar);
    if (PLAN_ONLY) return PyFloat_FromDouble(planned_speedup(problem, threads));
    const WithoutGil released;
    for (int i = problem.first_output; i < problem.operand_count; ++i) ask_for_huge_pages(tensors[i]);
    solve(problem, {parallel_for, parallel_for ? threads : 1});
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

// For a check of labels, where PyTorch's own maximum would take a tenth of a small call.
PyObject* largest(PyObject*, PyObject* object) {
  try {
    Tensor row;
    describe(object, row);
    if (row.dims != 1 || row.dtype != DType::MASK64) throw std::invalid_argument("largest() takes a row of int64");
    Index found = INT64_MIN;
    for (Index i = 0; i < row.size[0]; ++i) found = max(found, reinterpret_cast<Index*>(row.data)[i * row.stride[0]]);
    return PyLong_FromLongLong(found);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  }
}

PyObject* configure(PyObject*, PyObject* args) {
  unsigned long long address;
  PyObject* codes;
  if (!PyArg_ParseTuple(args, "KO!", &address, &PyDict_Type, &codes)) return nullptr;
  parallel_for = reinterpret_cast<ParallelFor>(address);
  Py_INCREF(codes);
  Py_XDECREF(dtype_codes);
  dtype_codes = codes;
  Py_RETURN_NONE;
}

PyObject* use_extensions(PyObject*, PyObject* args) {
  int real, imitated;
  if (!PyArg_ParseTuple(args, "pp", &real, &imitated)) return nullptr;
  real_extensions = real ? extensions_of_cpu() : Extensions{};
  imitated_extensions = {bool(imitated), bool(imitated), bool(imitated)};
  return Py_BuildValue("NNN", PyBool_FromLong(real_extensions.byte_dots),
                       PyBool_FromLong(real_extensions.bfloat16_dots), PyBool_FromLong(real_extensions.matrix_unit));
}

template <class Item, class Filter>
PyObject* names(const Item* items, size_t count, Filter wanted) {
  PyObject* list = PyList_New(0);
  for (size_t i = 0; list && i < count && wanted(items[i]); ++i) {
    PyObject* name = PyUnicode_FromString(items[i].name);
    if (!name || PyList_Append(list, name) != 0) Py_CLEAR(list);
    Py_XDECREF(name);
  }
  return list;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const size_t count = sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS;
  return names(INSTRUCTION_SETS, count, [](const InstructionSet& set) { return set.supported(); });
}

PyObject* kernels(PyObject*, PyObject*) {
  return names(portable::LIBRARY.kernels, portable::LIBRARY.count, [](const Kernel&) { return true; });
}

PyMethodDef METHODS[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run<false>)), METH_FASTCALL,
     "run(instruction_set, kernel, threads, scalar, *tensors): the first two are positions in their lists."},
    {"planned_speedup", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run<true>)), METH_FASTCALL,
     "Takes the arguments of run, runs nothing, and estimates the gain from the threads."},
    {"largest", largest, METH_O, "The largest number in a one-dimensional tensor of int64."},
    {"configure", configure, METH_VARARGS, "configure(address of torch_parallel_for or 0, {dtype: code})"},
    {"use_extensions", use_extensions, METH_VARARGS,
     "use_extensions(real, imitated) -> whether AVX-512 now uses (byte dots, bfloat16 dots, AMX). Imitation is for "
     "tests."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU can run, slowest first."},
    {"kernels", kernels, METH_NOARGS, "The names of the kernels."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT, "fastproto._cpu", nullptr, -1, METHODS, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastproto

PyMODINIT_FUNC PyInit__cpu() {
  using namespace fastproto;
  DATA_PTR = PyUnicode_InternFromString("data_ptr");
  DTYPE = PyUnicode_InternFromString("dtype");
  SHAPE = PyUnicode_InternFromString("shape");
  STRIDE = PyUnicode_InternFromString("stride");
  return DATA_PTR && DTYPE && SHAPE && STRIDE ? PyModule_Create(&MODULE) : nullptr;
}
