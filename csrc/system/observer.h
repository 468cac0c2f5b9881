/* The observer: one idle thread in each worker, which acts when the main thread cannot.
 *
 * On request, the observer reports the main thread's Python stack, without disturbing that thread.
 * When a worker is stuck in one env while closing, the observer has the other envs closed.
 */
#ifdef _WIN32
#include "observer_windows.h"
#else
#include "observer_posix.h"
#endif
