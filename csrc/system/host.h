/* What the compiled code asks of the operating system.
 *
 * host_posix.h and host_windows.h each define these:
 *
 *   now_ns()                          a clock that never goes back, and that all processes share
 *   yield_cpu(), nap(ms)
 *   wake_word(), sleep_on_word()      a futex, where there is one; otherwise a nap
 *   send_hint(), await_hints()        waking through a pipe or an event
 *   map_file(), unmap_file(), discard_pages()
 *   read_at(), write_at(), resize_file(), file_size(), punch_hole()
 *
 * A file is a descriptor, or on Windows a handle, which also fits an int. A function that fails
 * returns -1 or NULL, and sets errno.
 */
#ifndef SHMVEC_HOST_H
#define SHMVEC_HOST_H

#include <errno.h>
#include <stddef.h>

#include "compiler.h"

#define MOST_HINTS 32 /* the most pipes or events that await_hints() can wait for */

#ifdef _WIN32
#include "host_windows.h"
#else
#include "host_posix.h"
#endif
#endif
