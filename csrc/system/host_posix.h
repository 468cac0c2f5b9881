/* host.h for Linux and macOS. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#define yield_cpu() sched_yield()
#define nap(ms) poll(NULL, 0, ms)

#ifdef __linux__
#include <sys/syscall.h>
/* These constants are from <linux/futex.h>, which musl lacks. The kernel never changes them. */
#define FUTEX_WAIT_BITSET 9
#define FUTEX_WAKE_BITSET 10

static inline void wake_word(uint32_t *word, uint32_t seats) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, seats);
}

static inline void sleep_on_word(uint32_t *word, uint32_t seen, uint32_t seats, int64_t deadline) {
    struct timespec until = {deadline / 1000000000, deadline % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen, &until, NULL, seats);
}

#define punch_hole(file, start, size) fallocate(file, 3 /* and keep the size */, start, size)
#else
#define wake_word(word, seats) ((void)0)
#define sleep_on_word(word, seen, seats, deadline) nap(1)
#define punch_hole(file, start, size) (-1)
#endif

/* A full pipe refuses the byte. That does no harm, since a full pipe is readable already. */
static inline int send_hint(int writer) { return (int)write(writer, "", 1); }

static inline void await_hints(const int *readers, int count, int64_t ns) {
    struct pollfd pipes[MOST_HINTS];
    char hints[64];
    for (int i = 0; i < count; i++) pipes[i] = (struct pollfd){readers[i], POLLIN, 0};
    if (poll(pipes, count, (int)((ns + 999999) / 1000000)) <= 0) return;
    for (int i = 0; i < count; i++)
        if (pipes[i].revents && read(pipes[i].fd, hints, sizeof hints) < 0) continue;
}

static inline void *map_file(int file, size_t size, int64_t offset) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    return start == MAP_FAILED ? NULL : start;
}

static inline int64_t file_size(int file) {
    struct stat status;
    return fstat(file, &status) ? -1 : status.st_size;
}

#define unmap_file(start, size) munmap(start, size)
#define read_at pread
#define write_at pwrite
#define resize_file ftruncate

#ifdef MADV_REMOVE
#define discard_pages(start, size) madvise(start, size, MADV_REMOVE)
#else
#define discard_pages(start, size) (-1)
#endif
