"""Triton kernels, each with the function that launches it.

Triton compiles a variant for each integer argument that is 1 or a multiple of 16, and for each
pointer's alignment. So an argument here is either a constant of the model, or the start of an
allocation, or listed in do_not_specialize: no new batch can cause a compilation while serving.
"""
