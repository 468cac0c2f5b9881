#include <string.h>
static inline void copy_bytes(char *target, const char *source, size_t size) {
    memmove(target, source, size);
}
