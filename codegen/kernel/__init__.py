"""Scheduled kernels to LLVM IR."""
