"""The kernels. Only the compiler's process imports them.

An op's kernel is ``kernel(record, frame, lo, hi, thread)``: it does units lo to hi of the op. Kernels check no bounds.
The order of each sum depends on the model and the token's position alone, and the compiler may not reorder one.
"""
