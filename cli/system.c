/* The clock, the peak of memory, and whole reads and writes of files and pipes. */
#include "system.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 16 };

double seconds_now(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Not by getrusage, whose figure includes the process that started this one. */
int64_t peak_resident_bytes(void) {
    static const char key[] = "VmHWM:";
    FILE *file = fopen("/proc/self/status", "r");
    if (!file)
        return 0;
    int64_t bytes = 0;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) == 0)
            bytes = strtoll(line + strlen(key), NULL, 10) * 1024;
    }
    fclose(file);
    return bytes;
}

bool is_standard_stream(const char *path) {
    return strcmp(path, "-") == 0;
}

/* Whether a read or a write that failed should be made again. A pipe may have been left
 * non-blocking by another program that shares it. */
static bool can_retry(int descriptor, short event) {
    if (errno != EAGAIN)
        return errno == EINTR;
    struct pollfd wanted = {.fd = descriptor, .events = event};
    return poll(&wanted, 1, -1) >= 0 || errno == EINTR;
}

static outcome cannot_read(const char *path, const char *cause) {
    return REFUSE(IO_FAILED, "%s: cannot read: %s", path, cause);
}

static outcome read_descriptor(int descriptor, const char *path, contents *to) {
    struct stat file;
    if (fstat(descriptor, &file) != 0)
        return cannot_read(path, strerror(errno));
    if (S_ISCHR(file.st_mode) || S_ISBLK(file.st_mode))
        return cannot_read(path, "it is a device, not a file or a pipe");
    for (size_t room = (size_t)file.st_size + READ_BYTES;; room = to->size + 1) {
        if (!memory_reserve((void *)&to->bytes, &to->capacity, room, 1))
            return OUT_OF_MEMORY;
        ssize_t count = read(descriptor, to->bytes + to->size, to->capacity - to->size);
        if (count == 0)
            return DONE;
        if (count > 0)
            to->size += (size_t)count;
        else if (!can_retry(descriptor, POLLIN))
            return cannot_read(path, strerror(errno));
    }
}

outcome read_whole(const char *path, contents *result) {
    if (is_standard_stream(path))
        return read_descriptor(STDIN_FILENO, "standard input", result);
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0)
        return cannot_read(path, strerror(errno));
    outcome code = read_descriptor(descriptor, path, result);
    close(descriptor);
    return code;
}

outcome write_whole(int descriptor, const char *name, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(descriptor, (const char *)bytes + done, size - done);
        if (count >= 0) {
            done += (size_t)count;
        } else if (!can_retry(descriptor, POLLOUT)) {
            int cause = errno;
            fail(RUSH_IO_ERROR, "%s: cannot write: %s", name, strerror(cause));
            errno = cause;
            return IO_FAILED;
        }
    }
    return DONE;
}
