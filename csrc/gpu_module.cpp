// The Python module smoothciou_kernels._cuda.
#include "binding.h"
#include "gpu.h"

using namespace smoothciou;

static PyObject* none_unless(const char* error) {
  if (error) return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", error);
  Py_RETURN_NONE;
}

static PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  Call call;
  long long driver[5];
  if (!parse_call(args, positional, keywords, call, driver)) return nullptr;
  const auto [device, stream, blocks, threads, partials] = driver;
  const Grid grid{int(device), reinterpret_cast<void*>(stream), int(blocks), int(threads),
                  reinterpret_cast<Totals*>(partials)};
  const char* error;
  Py_BEGIN_ALLOW_THREADS  // a launch blocks when the GPU's queue is full
  error = run_on_cuda(call, grid);
  Py_END_ALLOW_THREADS
  return none_unless(error);
}

static PyObject* check(PyObject*, PyObject* device) {
  const long index = PyLong_AsLong(device);
  return PyErr_Occurred() ? nullptr : none_unless(check_device(int(index)));
}

static PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL | METH_KEYWORDS, "run(**call, driver=(device, stream, blocks, threads, partials))"},
    {"check", check, METH_O, "Raises unless the kernels load on this device."},
    {}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

PyMODINIT_FUNC PyInit__cuda() { return create_module(&definition); }
