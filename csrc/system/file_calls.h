/* A seccomp filter that stops each system call on a named file, until another process answers.
 *
 * The filter holds for all threads of a process, and for all that it forks or starts. It guards
 * against mistakes only: a process could still change a name after that has been looked at.
 *
 * A signal whose handler lacks SA_RESTART, as Python's do, fails a call with EINTR in the moment
 * before the listener receives it. A repeating timer would soon hit that, so it is stopped too.
 */
#ifndef SHMVEC_FILE_CALLS_H
#define SHMVEC_FILE_CALLS_H

#include <errno.h>
#include <stdint.h>

#include "compiler.h"

enum { OPENS, TRUNCATES, REMOVES, RENAMES, LINKS, MAKES_FOLDER, SETS_TIMER };

typedef struct {
    uint64_t id;
    int thread, kind, flags; /* the flags are those of an open */
    int folders[2];          /* the descriptor at which each path starts, or AT_FDCWD */
    uint64_t paths[2];       /* addresses in the thread's memory, or 0 */
} file_call_t;

#if defined(__linux__) && (defined(ON_X86_64) || defined(ON_ARM64))
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's interface, as in <linux/seccomp.h>. Many build machines have an older header. */
typedef struct { uint16_t code; uint8_t if_true, if_false; uint32_t value; } instruction_t;
typedef struct { uint64_t id; uint32_t thread, flags; int32_t number; uint32_t architecture;
                 uint64_t instruction, arguments[6]; } notification_t;
typedef struct { uint64_t id; int64_t value; int32_t error; uint32_t goes_on; } response_t;
#define LOAD(offset) ((instruction_t){0x20, 0, 0, offset})
#define IF_EQUAL(value, skip, else_skip) ((instruction_t){0x15, skip, else_skip, value})
#define RETURN(action) ((instruction_t){0x06, 0, 0, action})
enum { SET_FILTER = 1, ALLOW = 0x7fff0000, NOTIFY = 0x7fc00000, FAIL_WITH = 0x50000, OPENAT2 = 437 };
/* TSYNC, SPEC_ALLOW (or kernels before 5.16 slow the process down), NEW_LISTENER, TSYNC_ESRCH.
 * The last needs Linux 5.7, which also has all else that is used here. */
#define FILTER_FLAGS (1 | 4 | 8 | 16)
/* From Linux 5.19 on, a signal no longer interrupts a call that the listener has received. */
#define WAIT_KILLABLE_RECV 32
#ifdef ON_X86_64
#define ARCHITECTURE 0xC000003E
#else
#define ARCHITECTURE 0xC00000B7
#endif

/* Where each call has its arguments, counted from 1. A 0 means that it lacks the argument. */
static const struct { int number, kind, folders[2], paths[2], flags; } FILE_CALLS[] = {
    {SYS_openat, OPENS, {1}, {2}, 3},
    {SYS_truncate, TRUNCATES, {0}, {1}},
    {SYS_ftruncate, TRUNCATES, {1}, {0}},
    {SYS_unlinkat, REMOVES, {1}, {2}},
    {SYS_renameat, RENAMES, {1, 3}, {2, 4}},
    {SYS_renameat2, RENAMES, {1, 3}, {2, 4}},
    {SYS_linkat, LINKS, {1, 3}, {2, 4}},
    {SYS_symlinkat, LINKS, {0, 2}, {1, 3}},
    {SYS_mkdirat, MAKES_FOLDER, {1}, {2}},
    {SYS_setitimer, SETS_TIMER, {0}, {2}}, /* with the timer in place of a path */
#ifdef ON_X86_64
    {SYS_open, OPENS, {0}, {1}, 2},
    {SYS_creat, TRUNCATES, {0}, {1}},
    {SYS_unlink, REMOVES, {0}, {1}},
    {SYS_rmdir, REMOVES, {0}, {1}},
    {SYS_rename, RENAMES, {0}, {1, 2}},
    {SYS_link, LINKS, {0}, {1, 2}},
    {SYS_symlink, LINKS, {0}, {1, 2}},
    {SYS_mkdir, MAKES_FOLDER, {0}, {1}},
#endif
};
enum { FILE_CALL_COUNT = sizeof FILE_CALLS / sizeof *FILE_CALLS };

static int install_filter(void) {
    /* The flags of openat2 are behind a pointer. Its users fall back on openat. */
    instruction_t code[8 + FILE_CALL_COUNT] = {
        LOAD(4), IF_EQUAL(ARCHITECTURE, 1, 0), RETURN(ALLOW),
        LOAD(0), IF_EQUAL(OPENAT2, 0, 1), RETURN(FAIL_WITH | ENOSYS),
    };
    struct { unsigned short count; instruction_t *code; } program = {6, code};
    for (int i = 0; i < FILE_CALL_COUNT; i++)
        code[program.count++] = IF_EQUAL(FILE_CALLS[i].number, FILE_CALL_COUNT - i, 0);
    code[program.count++] = RETURN(ALLOW);
    code[program.count++] = RETURN(NOTIFY);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) return -1;
    long listener = syscall(SYS_seccomp, SET_FILTER, FILTER_FLAGS | WAIT_KILLABLE_RECV, &program);
    if (listener < 0) listener = syscall(SYS_seccomp, SET_FILTER, FILTER_FLAGS, &program);
    return (int)listener;
}

/* Installs the filter, and sends its listener over `socket`. No other code may run in between,
 * since a file that it opened would wait for a listener that nobody has. */
static int hand_over_file_calls(int socket) {
    union { struct cmsghdr header; char space[CMSG_SPACE(sizeof(int))]; } control;
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
    int listener = install_filter(), result;
    if (listener < 0) return -1;
    /* SET_FLAGS with SYNC_WAKE_UP, from Linux 6.6 on: the two processes take turns on one CPU. */
    ioctl(listener, _IOW('!', 4, uint64_t), 1);
    memset(&control, 0, sizeof control);
    control.header.cmsg_len = CMSG_LEN(sizeof listener);
    control.header.cmsg_level = SOL_SOCKET, control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &listener, sizeof listener);
    while ((result = (int)sendmsg(socket, &message, 0)) < 0 && errno == EINTR) {}
    close(listener);
    return result;
}

static int receive_file_call(int listener, file_call_t *call) {
    notification_t got = {0};
    uint64_t arguments[7] = {0};
    int i = 0;
    if (ioctl(listener, (int)_IOWR('!', 0, notification_t), &got)) return -1;
    while (FILE_CALLS[i].number != got.number) i++;
    memcpy(arguments + 1, got.arguments, sizeof got.arguments);
    *call = (file_call_t){got.id, got.thread, FILE_CALLS[i].kind, arguments[FILE_CALLS[i].flags]};
    for (int k = 0; k < 2; k++) {
        int folder = FILE_CALLS[i].folders[k];
        call->folders[k] = folder ? (int)arguments[folder] : AT_FDCWD;
        call->paths[k] = arguments[FILE_CALLS[i].paths[k]];
    }
    return 0;
}

/* Unless the call `goes_on`, it ends without having done anything, with `error` or as a success. */
static void answer_file_call(int listener, uint64_t id, int goes_on, int error) {
    response_t response = {id, 0, -error, goes_on};
    while (ioctl(listener, (int)_IOWR('!', 1, response_t), &response) && errno == EINTR) {}
}
#else
#define hand_over_file_calls(socket) (errno = ENOSYS, -1)
#define receive_file_call(listener, call) (errno = ENOSYS, -1)
#define answer_file_call(listener, id, goes_on, error)
#endif

#endif
