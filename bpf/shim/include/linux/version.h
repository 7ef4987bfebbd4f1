/* Selects bcc's own helper definitions only. Every kernel offset comes from BTF. */
#define KERNEL_VERSION(a, b, c) (((a) << 16) + ((b) << 8) + (c))
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 17, 0)
