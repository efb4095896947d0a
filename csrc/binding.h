// Reads a Call from Python's keyword arguments. Only the limited API and no torch header is used, so one
// build serves every Python and every torch.
#pragma once

#include <Python.h>

#include <iterator>

#include "call.h"

#ifndef SMOOTHCIOU_SOURCES_DIGEST
#define SMOOTHCIOU_SOURCES_DIGEST unknown
#endif

namespace smoothciou {

// A Call's inputs first, in the order of `inputs` below.
constexpr const char* kKeywords[] = {"pred",      "target",      "weight",   "mask",    "divisor", "upstream", "loss",   "count",
                                     "grad_pred", "grad_target", "settings", "options", "rows",    "layout",   "driver", "kept", "steps"};
enum Keyword : size_t { kUpstream = 5, kLoss, kCount, kGradPred, kGradTarget, kSettings, kOptions, kRows, kLayout, kDriver, kKept, kSteps, kKeywordCount };
static_assert(std::size(kKeywords) == kKeywordCount);
// Python interns the keywords of a call too, so that comparing addresses finds them.
static PyObject* interned_keywords[kKeywordCount];

template <size_t count>
void read_integers(PyObject* tuple, long long (&values)[count], size_t at_least = count) {
  const size_t size = tuple && PyTuple_CheckExact(tuple) ? size_t(PyTuple_Size(tuple)) : 0;
  if (size < at_least || size > count) return PyErr_SetString(PyExc_TypeError, "a tuple of integers has the wrong length");
  for (size_t i = 0; i < size; ++i) values[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, Py_ssize_t(i)));
}

inline long long to_integer(PyObject* object) { return !object || object == Py_None ? 0 : PyLong_AsLongLong(object); }

inline void* to_address(long long integer) { return reinterpret_cast<void*>(uintptr_t(integer)); }

// Nothing, a number, or (address, dtype, row stride). The stride may be left out.
inline Operand to_operand(PyObject* object, int64_t row_stride = 0) {
  if (!object || object == Py_None) return {nullptr, DType::float32, 0, 0, 0, 0, 1.0};
  if (!PyTuple_CheckExact(object)) return {nullptr, DType::float32, 0, 0, 0, 0, PyFloat_AsDouble(object)};
  long long v[3] = {0, 0, row_stride};
  read_integers(object, v, 2);
  return {to_address(v[0]), DType(v[1]), v[2], 1, 0, 0, 0.0};
}

// Of boxes that are not packed: the four strides of pred, those of target, and the Nesting.
inline void read_layout(PyObject* object, Call& call) {
  long long v[10] = {call.numbers(), 1, 0, 0, call.numbers(), 1, 0, 0, 0, 0};
  if (object && object != Py_None) read_integers(object, v);
  call.pred = {call.pred.data, call.pred.dtype, v[0], v[1], v[2], v[3], 0.0};
  call.target = {call.target.data, call.target.dtype, v[4], v[5], v[6], v[7], 0.0};
  call.nesting = {v[8], v[9]};
}

// From the bytes of an array of Step. Returns false unless they name formulas and settings that exist.
inline bool read_steps(PyObject* object, Steps& kind) {
  const size_t size = object && PyBytes_CheckExact(object) ? size_t(PyBytes_Size(object)) : 0;
  if (!size || size > sizeof kind.steps || size % sizeof(Step)) return false;
  memcpy(kind.steps, PyBytes_AsString(object), size);
  kind.count = int(size / sizeof(Step));
  for (int at = 0; at < kind.count; ++at) {
    if (uint8_t(kind.steps[at].formula) >= kFormulas) return false;
    for (int8_t place : kind.steps[at].settings) {
      if (uint8_t(place) >= kMostNumbers) return false;
    }
  }
  return true;
}

// Sorts a call's arguments by keyword. Those that it left out stay null.
inline void read_keywords(PyObject* const* args, Py_ssize_t positional, PyObject* keywords, PyObject* (&given)[kKeywordCount]) {
  if (positional || !keywords) return PyErr_SetString(PyExc_TypeError, "the extension takes only keywords");
  for (Py_ssize_t at = 0, size = PyTuple_Size(keywords); at < size; ++at) {
    PyObject* name = PyTuple_GetItem(keywords, at);
    size_t place = 0;
    while (place < kKeywordCount && interned_keywords[place] != name) ++place;
    if (place == kKeywordCount) return PyErr_SetString(PyExc_TypeError, "the extension has no such keyword");
    given[place] = args[at];
  }
}

// `driver` takes the driver's own integers. Returns false with a Python error set.
template <size_t count>
bool parse_call(PyObject* const* args, Py_ssize_t positional, PyObject* keywords, Call& call, long long (&driver)[count]) {
  PyObject* given[kKeywordCount] = {};
  read_keywords(args, positional, keywords, given);
  if (!(given[kSettings] && PyTuple_CheckExact(given[kSettings]) && PyTuple_Size(given[kSettings]) <= kMostNumbers &&
        read_steps(given[kSteps], call.kind))) {
    PyErr_SetString(PyExc_TypeError, "the extension does not take these arguments");
    return false;
  }
  Operand* const inputs[] = {&call.pred, &call.target, &call.weight, &call.mask, &call.divisor, &call.upstream};
  for (size_t i = 0; i < std::size(inputs); ++i) *inputs[i] = to_operand(given[i]);
  long long options[2] = {};
  read_integers(given[kOptions], options);
  call.box_format = BoxFormat(options[0]), call.reduction = Reduction(options[1]);
  read_layout(given[kLayout], call);
  const DType real = call.in_float64() ? DType::float64 : DType::float32;
  call.loss = {to_address(to_integer(given[kLoss])), real, 1, 1, 0, 0, 0.0};
  call.count = {to_address(to_integer(given[kCount])), real, 1, 1, 0, 0, 0.0};
  call.grad_pred = to_operand(given[kGradPred], call.numbers()), call.grad_target = to_operand(given[kGradTarget], call.numbers());
  call.setting_count = int(PyTuple_Size(given[kSettings]));
  for (int i = 0; i < call.setting_count; ++i) call.settings[i] = to_operand(PyTuple_GetItem(given[kSettings], i));
  read_integers(given[kDriver], driver);
  call.rows = to_integer(given[kRows]);
  return !PyErr_Occurred();
}

template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// The module tells what it was built from, so that Python can refuse a stale one.
inline PyObject* create_module(PyModuleDef* definition) {
  for (size_t i = 0; i < kKeywordCount; ++i) {
    if (!(interned_keywords[i] = PyUnicode_InternFromString(kKeywords[i]))) return nullptr;
  }
  PyObject* module = PyModule_Create(definition);
  if (!module) return nullptr;
#ifdef Py_GIL_DISABLED
  PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  if (PyModule_AddStringConstant(module, "kinds_digest", kKindsDigest) ||
      PyModule_AddStringConstant(module, "sources_digest", SMOOTHCIOU_TEXT(SMOOTHCIOU_SOURCES_DIGEST))) {
    Py_CLEAR(module);
  }
  return module;
}

}  // namespace smoothciou
