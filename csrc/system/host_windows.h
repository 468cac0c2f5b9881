/* host.h for Windows. WaitOnAddress does not work across processes, so events wake the sleepers. */
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>
#include <winioctl.h>

#define as_handle(file) ((HANDLE)(intptr_t)(file))

static inline int64_t now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
    return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

#define yield_cpu() SwitchToThread()
#define nap(ms) await_hints(NULL, 0, (ms) * (int64_t)1000000)
#define wake_word(word, seats) ((void)0)
#define sleep_on_word(word, seen, seats, deadline) nap(1)
#define send_hint(event) SetEvent(as_handle(event))

#define CLOCK_TICK_NS 16000000
#define HIGH_RESOLUTION_TIMER 2 /* CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, which older SDKs lack */

/* A wait's own time limit is rounded up to the system's tick of 15.6 ms. So a shorter wait also
 * waits for a timer of high resolution, which Windows has since version 1803. */
static inline void await_hints(const int *events, int count, int64_t ns) {
    HANDLE handles[MOST_HINTS + 1], timer = NULL;
    LARGE_INTEGER due;
    DWORD ms = (DWORD)((ns + 999999) / 1000000);
    due.QuadPart = -(ns / 100 + 1); /* in units of 100 ns, and negative for a time from now */
    for (int i = 0; i < count; i++) handles[i] = as_handle(events[i]);
    if (ns < CLOCK_TICK_NS)
        timer = CreateWaitableTimerExW(NULL, NULL, HIGH_RESOLUTION_TIMER, TIMER_ALL_ACCESS);
    if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, FALSE)) handles[count++] = timer;
    if (count)
        WaitForMultipleObjects(count, handles, FALSE, ms);
    else
        Sleep(ms);
    if (timer) CloseHandle(timer);
}

/* Sets errno from GetLastError(), and returns -1. */
static inline int failed(void) {
    switch (GetLastError()) {
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL: errno = ENOSPC; break;
    case ERROR_COMMITMENT_LIMIT:
    case ERROR_NOT_ENOUGH_MEMORY: errno = ENOMEM; break;
    case ERROR_INVALID_HANDLE: errno = EBADF; break;
    case ERROR_ACCESS_DENIED: errno = EACCES; break;
    default: errno = EIO;
    }
    return -1;
}

/* `file` is a file's handle, or a mapping object such as that of a SharedMemory. The view keeps the
 * file and the mapping object alive. */
static inline void *map_file(int file, size_t size, int64_t offset) {
    HANDLE made = CreateFileMappingW(as_handle(file), NULL, PAGE_READWRITE, 0, 0, NULL);
    void *start = NULL;
    if (made || GetLastError() == ERROR_INVALID_HANDLE) /* `file` may be a mapping object */
        start = MapViewOfFile(made ? made : as_handle(file), FILE_MAP_WRITE, (DWORD)(offset >> 32),
                              (DWORD)offset, size);
    if (!start) failed();
    if (made) CloseHandle(made);
    return start;
}

#define unmap_file(start, size) UnmapViewOfFile(start)
#define discard_pages(start, size) (-1)

static inline OVERLAPPED at_offset(int64_t offset) {
    OVERLAPPED place = {0};
    place.Offset = (DWORD)offset;
    place.OffsetHigh = (DWORD)(offset >> 32);
    return place;
}

static inline int64_t read_at(int file, void *data, size_t size, int64_t offset) {
    OVERLAPPED place = at_offset(offset);
    DWORD moved;
    if (ReadFile(as_handle(file), data, (DWORD)size, &moved, &place)) return moved;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : failed();
}

static inline int64_t write_at(int file, const void *data, size_t size, int64_t offset) {
    OVERLAPPED place = at_offset(offset);
    DWORD moved;
    if (WriteFile(as_handle(file), data, (DWORD)size, &moved, &place)) return moved;
    return failed();
}

static inline int resize_file(int file, int64_t size) {
    FILE_END_OF_FILE_INFO end;
    end.EndOfFile.QuadPart = size;
    BOOL done = SetFileInformationByHandle(as_handle(file), FileEndOfFileInfo, &end, sizeof end);
    return done ? 0 : failed();
}

static inline int64_t file_size(int file) {
    LARGE_INTEGER size;
    return GetFileSizeEx(as_handle(file), &size) ? size.QuadPart : failed();
}

static inline int punch_hole(int file, int64_t start, int64_t size) {
    int64_t range[2] = {start, start + size}; /* a FILE_ZERO_DATA_INFORMATION */
    DWORD returned;
    BOOL done = DeviceIoControl(as_handle(file), FSCTL_SET_ZERO_DATA, range, sizeof range, NULL, 0,
                                &returned, NULL);
    return done ? 0 : failed();
}
