"""Follow the README on a whole Debian machine under QEMU, and cut its power."""
