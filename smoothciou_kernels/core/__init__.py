"""Runs a kind on tensors.

`autograd.loss` takes every call. The first call with some options and dtypes has its `arguments` checked and picks one
of the `backends`. A `plan` caches that, so later calls only check shapes and values. Compilers and tracers get the
registered `ops` instead. There are no float atomics, so a result repeats bit for bit.

The criteria and adapters hold a kind as a `box_term`. `compat` has every private name of torch and Triton that we use.
"""
