"""Repeat the kernel-facing tests on other kernels and filesystems, under QEMU."""
