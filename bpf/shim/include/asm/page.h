/* Only sizes the ring, whose page count bcc multiplies by this. */
#define PAGE_SIZE 4096
