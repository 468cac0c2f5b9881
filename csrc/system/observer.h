/* The observer: one idle thread in each worker, which acts when the main thread cannot.
 *
 * On request it reports the main thread's Python stack, without disturbing that thread. It also
 * sees to it that a stuck worker closes its other envs.
 */
#ifdef _WIN32
#include "observer_windows.h"
#else
#include "observer_posix.h"
#endif
