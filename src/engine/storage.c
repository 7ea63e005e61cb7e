/* Reading files by position, and replacing them atomically. */
#include "engine/storage.h"

#include "base/memory.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Some systems refuse a larger count in one call. */
enum { TRANSFER_MAX = 1 << 30, LINKS_MAX = 40, NAME_ATTEMPTS_MAX = 1000, PERMISSION_BITS = 0777 };

status fail_in(const char *path, status code) {
    enum { SHOWN_MAX = MESSAGE_MAX / 3 };
    if (code == RUSH_OK || !path)
        return code;
    /* A long path loses its start, so that the cause still fits. */
    size_t length = strlen(path);
    const char *shown = length > SHOWN_MAX ? path + length - SHOWN_MAX : path;
    while (shown > path && ((unsigned char)*shown & 0xc0) == 0x80)
        shown++;
    return fail(code, "%s%s: %s", shown > path ? "..." : "", shown, status_message());
}

static status check_regular(const struct stat *facts, const char *action) {
    if (S_ISREG(facts->st_mode))
        return RUSH_OK;
    if (S_ISDIR(facts->st_mode))
        return fail_system(EISDIR, action);
    fail_system(EINVAL, action);
    return fail(RUSH_IO_ERROR, "%s: it is a device, a pipe or a socket", action);
}

status source_open(const char *path, source *result) {
    /* Without O_NONBLOCK, opening a pipe would wait for its writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (descriptor < 0)
        return fail_system(errno, "cannot open the file");
    struct stat facts;
    bool known = fstat(descriptor, &facts) == 0 && fcntl(descriptor, F_SETFL, 0) == 0;
    status code = known ? check_regular(&facts, "cannot read the file")
                        : fail_system(errno, "cannot read the file");
    if (!known || code != RUSH_OK) {
        close(descriptor);
        return code;
    }
    *result = (source){.is_file = true, .descriptor = descriptor, .size = (uint64_t)facts.st_size};
    return RUSH_OK;
}

source source_of_memory(const void *bytes, size_t size) {
    return (source){.bytes = bytes, .size = size};
}

void source_close(source *s) {
    if (s->is_file)
        close(s->descriptor);
    *s = (source){0};
}

status source_read(const source *s, uint64_t offset, size_t size, void *to) {
    if (offset > s->size || size > s->size - offset)
        return fail(RUSH_BAD_FILE, "the file is truncated");
    if (!s->is_file && size > 0)
        memcpy(to, s->bytes + offset, size);
    for (size_t done = 0; s->is_file && done < size;) {
        size_t wanted = size - done < TRANSFER_MAX ? size - done : TRANSFER_MAX;
        ssize_t got = pread(s->descriptor, (char *)to + done, wanted, (off_t)(offset + done));
        if (got == 0)
            return fail(RUSH_BAD_FILE, "the file was truncated while it was being read");
        if (got < 0 && errno != EINTR)
            return fail_system(errno, "cannot read the file");
        done += got > 0 ? (size_t)got : 0;
    }
    return RUSH_OK;
}

/* Up to and with the last slash. */
static int directory_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

/* Unlike realpath, this also follows a link to a file that does not exist yet. */
static status follow_links(const char *path, text *target) {
    text_append(target, "%s", path);
    for (int links = 0; links < LINKS_MAX; links++) {
        TRY(text_status(target));
        char link[PATH_MAX];
        ssize_t length = readlink(target->chars, link, sizeof link);
        if (length <= 0)
            return RUSH_OK;
        target->length = link[0] == '/' ? 0 : (size_t)directory_length(target->chars);
        text_append(target, "%.*s", (int)length, link);
    }
    return fail_system(ELOOP, "cannot write the file");
}

/* Writing past this limit raises a signal that ends the process. */
static status check_size_limit(uint64_t size) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
        size > limit.rlim_cur)
        return fail_system(EFBIG, "cannot write the file");
    return RUSH_OK;
}

/* mkstemp would ignore the umask, and give a file that only its owner can read. */
static status create_temporary(sink *s, mode_t mode) {
    static atomic_uint counter;
    text name = {0};
    int number = EEXIST;
    for (int attempt = 0; attempt < NAME_ATTEMPTS_MAX && number == EEXIST; attempt++) {
        name.length = 0;
        text_append(&name, "%.*s.rushlight-%ld-%u.tmp", directory_length(s->target), s->target,
                    (long)getpid(), atomic_fetch_add(&counter, 1));
        if (name.failed)
            break;
        s->descriptor = open(name.chars, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (s->descriptor >= 0) {
            s->temporary = name.chars;
            return RUSH_OK;
        }
        number = errno;
    }
    status code = name.failed ? text_status(&name) : fail_system(number, "cannot create the file");
    text_free(&name);
    return code;
}

static status open_beside_target(const char *path, sink *s) {
    struct stat old;
    if (stat(path, &old) != 0) {
        if (errno != ENOENT || path[0] == '\0')
            return fail_system(errno, "cannot write the file");
        return create_temporary(s, 0666);
    }
    TRY(check_regular(&old, "cannot write the file"));
    if (faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) != 0)
        return fail_system(errno, "cannot write the file");
    TRY(create_temporary(s, S_IRUSR | S_IWUSR));
    /* The old file's owner and permissions are kept as far as the system allows. */
    if (fchown(s->descriptor, old.st_uid, old.st_gid) != 0 &&
        fchown(s->descriptor, (uid_t)-1, old.st_gid) != 0)
        old.st_mode = (old.st_mode & ~(mode_t)S_IRWXG) | (old.st_mode & S_IRWXO) << 3;
    (void)fchmod(s->descriptor, old.st_mode & PERMISSION_BITS);
    return RUSH_OK;
}

status sink_open(const destination *to, uint64_t size, sink *result) {
    *result = (sink){.descriptor = -1};
    if (!to->path)
        return to->allocate(to->context, size, (void **)&result->bytes);
    TRY(check_size_limit(size));
    text target = {0};
    status code = follow_links(to->path, &target);
    result->target = target.chars;
    if (code == RUSH_OK)
        code = open_beside_target(to->path, result);
    if (code != RUSH_OK)
        text_free(&target);
    return code;
}

status sink_write(const sink *s, uint64_t offset, const void *bytes, size_t size) {
    if (!s->temporary && size > 0)
        memcpy(s->bytes + offset, bytes, size);
    for (size_t done = 0; s->temporary && done < size;) {
        size_t wanted = size - done < TRANSFER_MAX ? size - done : TRANSFER_MAX;
        ssize_t put =
            pwrite(s->descriptor, (const char *)bytes + done, wanted, (off_t)(offset + done));
        if (put == 0 || (put < 0 && errno != EINTR))
            return fail_system(put == 0 ? ENOSPC : errno, "cannot write the file");
        done += put > 0 ? (size_t)put : 0;
    }
    return RUSH_OK;
}

/* Makes a renaming durable. The new file is in place by now, so a failure is not the save's. */
static void sync_directory_of(char *path) {
    path[directory_length(path)] = '\0';
    int descriptor = open(path[0] ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        (void)fsync(descriptor);
        close(descriptor);
    }
}

status sink_finish(sink *s, status code) {
    if (!s->temporary)
        return code;
    if (code == RUSH_OK && fsync(s->descriptor) != 0 && errno != EINVAL)
        code = fail_system(errno, "cannot write the file");
    if (close(s->descriptor) != 0 && errno != EINTR && code == RUSH_OK)
        code = fail_system(errno, "cannot write the file");
    if (code == RUSH_OK && rename(s->temporary, s->target) != 0)
        code = fail_system(errno, "cannot put the file in place");
    if (code == RUSH_OK)
        sync_directory_of(s->target);
    else
        unlink(s->temporary);
    memory_free(s->temporary);
    memory_free(s->target);
    *s = (sink){.descriptor = -1};
    return code;
}
