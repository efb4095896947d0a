// Reads a Call from Python's arguments. Only the limited API and no torch header is used, so one
// build serves every Python and every torch.
#pragma once

#include <Python.h>

#include "call.h"

namespace smoothciou {

constexpr Py_ssize_t kCallArguments = 17;

// None, a number, or (address, dtype, row stride, column stride).
inline Operand to_operand(PyObject* object) {
  if (object == Py_None) return {nullptr, DType::float32, 0, 0, 1.0};
  if (!PyTuple_CheckExact(object)) return {nullptr, DType::float32, 0, 0, PyFloat_AsDouble(object)};
  if (PyTuple_Size(object) != 4) {
    PyErr_SetString(PyExc_TypeError, "a tensor is passed as (address, dtype, row stride, column stride)");
    return {};
  }
  return {PyLong_AsVoidPtr(PyTuple_GetItem(object, 0)), DType(PyLong_AsLong(PyTuple_GetItem(object, 1))),
          PyLong_AsLongLong(PyTuple_GetItem(object, 2)), PyLong_AsLongLong(PyTuple_GetItem(object, 3)), 0.0};
}

// The driver's own `extra` integers follow the Call. Returns false with a Python error set.
template <size_t extras>
bool parse_call(PyObject* const* args, Py_ssize_t count, Call& call, long long (&extra)[extras]) {
  if (count != kCallArguments + Py_ssize_t(extras)) {
    PyErr_SetString(PyExc_TypeError, "the extension is from another version of smoothciou_kernels: reinstall it");
    return false;
  }
  call.formula.kind = Kind(PyLong_AsLong(*args++));
  call.formula.box_format = BoxFormat(PyLong_AsLong(*args++));
  call.formula.diagonal = Diagonal(PyLong_AsLong(*args++));
  call.reduction = Reduction(PyLong_AsLong(*args++));
  call.rows = PyLong_AsLongLong(*args++);
  Operand* const operands[] = {&call.pred,        &call.target,    &call.weight,    &call.mask,
                               &call.lambda_dist, &call.eps_shape, &call.divisor,   &call.upstream,
                               &call.loss,        &call.count,     &call.grad_pred, &call.grad_target};
  bool freed = false;
  for (Operand* operand : operands) {
    *operand = to_operand(*args);
    freed |= PyTuple_CheckExact(*args) && !operand->data;
    ++args;
  }
  for (long long& value : extra) value = PyLong_AsLongLong(*args++);
  if (PyErr_Occurred()) return false;
  if (freed && call.rows) {
    PyErr_SetString(PyExc_ValueError, "a tensor given to the box loss has no memory: was its storage freed?");
    return false;
  }
  return true;
}

template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace smoothciou
