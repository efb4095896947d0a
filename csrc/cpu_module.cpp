// The Python module smoothciou_kernels._cpu.
#include "binding.h"
#include "cpu.h"
#include "soft_nms.h"

using namespace smoothciou;

template <class... Work>
static PyObject* run_without_gil(const Work&... work) {
  bool failed = false;
  Py_BEGIN_ALLOW_THREADS
  try {
    run_on_cpu(work...);
  } catch (const std::bad_alloc&) {
    failed = true;
  }
  Py_END_ALLOW_THREADS
  if (failed) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

template <class Work>
static PyObject* drive(const Work& work, const long long (&driver)[2]) {
  const auto [instruction_set, max_threads] = driver;
  if (size_t(instruction_set) >= instruction_sets().size()) return PyErr_Format(PyExc_ValueError, "no such instruction set");
  return run_without_gil(work, instruction_sets()[instruction_set], int(max_threads));
}

static PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  Call call;
  long long driver[2];
  return parse_call(args, positional, keywords, call, driver) ? drive(call, driver) : nullptr;
}

static PyObject* scale(PyObject*, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  PyObject* given[kKeywordCount] = {};
  long long driver[2] = {}, options[2] = {};
  read_keywords(args, positional, keywords, given);
  read_integers(given[kOptions], options);
  read_integers(given[kDriver], driver);
  const Scaling scaling{static_cast<const float*>(to_address(to_integer(given[kKept]))),
                        float(to_operand(given[kUpstream]).number), to_operand(given[kGradPred]), to_integer(given[kRows]),
                        numbers_in_box(BoxFormat(options[0]))};
  return PyErr_Occurred() ? nullptr : drive(scaling, driver);
}

static PyObject* soft_nms(PyObject*, PyObject* args) {
  SoftNms c;
  const bool is_parsed = PyArg_ParseTuple(args, "LLLLLLLLppddd", &c.boxes, &c.scores, &c.classes, &c.kept, &c.kept_scores, &c.images, &c.count,
                                          &c.most, &c.in_float64, &c.is_gaussian, &c.sigma, &c.iou_threshold, &c.score_threshold);
  return is_parsed ? run_without_gil(c) : nullptr;
}

static PyObject* instruction_set_names(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(Py_ssize_t(instruction_sets().size()));
  Py_ssize_t at = 0;
  if (names) {
    for (const InstructionSet& set : instruction_sets()) PyTuple_SetItem(names, at++, PyUnicode_FromString(set.name));
  }
  return names;
}

static PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL | METH_KEYWORDS, "run(**call, driver=(instruction_set, max_threads))"},
    {"scale", as_method(scale), METH_FASTCALL | METH_KEYWORDS, "scale(options=, kept=, upstream=, grad_pred=, rows=, driver=)"},
    {"soft_nms", soft_nms, METH_VARARGS, "soft_nms(*the members of SoftNms)"},
    {"instruction_sets", instruction_set_names, METH_NOARGS, "The names of the usable instruction sets, fastest first."},
    {}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

PyMODINIT_FUNC PyInit__cpu() { return create_module(&definition); }
