/* Scratch directories and whole files for the tests. */
#include "engine_support.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char home[PATH_MAX];
static char scratch[PATH_MAX];

int enter_scratch(void **state) {
    (void)state;
    const char *base = getenv("TMPDIR");
    (void)snprintf(scratch, sizeof scratch, "%s/rushlight test \xc3\xa9.XXXXXX",
                   base ? base : "/tmp");
    return !getcwd(home, sizeof home) || !mkdtemp(scratch) || chdir(scratch) != 0;
}

static int is_real_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int visit_entries(const char *directory, int (*visit)(const char *path)) {
    struct dirent **entries = NULL;
    int count = scandir(directory, &entries, is_real_entry, NULL);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        if (visit && snprintf(path, sizeof path, "%s/%s", directory, entries[i]->d_name) > 0)
            visit(path);
        free(entries[i]);
    }
    free((void *)entries);
    return count;
}

static int remove_tree(const char *path) {
    if (unlink(path) == 0)
        return 0;
    visit_entries(path, remove_tree);
    return rmdir(path);
}

int leave_scratch(void **state) {
    (void)state;
    return chdir(home) != 0 || remove_tree(scratch) != 0;
}

int count_entries(const char *directory) {
    return visit_entries(directory, NULL);
}

static status allocate_bytes(void *context, size_t size, void **data) {
    bytes *b = context;
    *b = (bytes){malloc(size > 0 ? size : 1), size};
    if (!b->data)
        fail_msg("out of memory");
    *data = b->data;
    return RUSH_OK;
}

destination into_bytes(bytes *result) {
    return (destination){.allocate = allocate_bytes, .context = result};
}

bytes read_file(const char *path) {
    FILE *stream = fopen(path, "rb");
    if (!stream || fseek(stream, 0, SEEK_END) != 0)
        fail_msg("cannot read %s", path);
    bytes file = {0};
    void *data = NULL;
    allocate_bytes(&file, (size_t)ftell(stream), &data);
    rewind(stream);
    assert_int_equal(fread(data, 1, file.size, stream), file.size);
    assert_int_equal(fclose(stream), 0);
    return file;
}

void write_file(const char *path, const void *data, size_t size) {
    FILE *stream = fopen(path, "wb");
    if (!stream)
        fail_msg("cannot write %s", path);
    assert_int_equal(fwrite(data, 1, size, stream), size);
    assert_int_equal(fclose(stream), 0);
}

bytes container_of(const char *header, size_t data_size) {
    uint64_t length = strlen(header);
    bytes file = {0};
    void *data = NULL;
    allocate_bytes(&file, sizeof length + length + data_size, &data);
    memcpy(data, &length, sizeof length);
    for (size_t i = 0; i < length + data_size; i++)
        file.data[sizeof length + i] = (char)(i < length ? header[i] : (char)(i - length + 1));
    return file;
}

bytes engine_of(const char *graph_text, const char *signature_text, const tensor *states,
                size_t state_count) {
    graph *g = parse_graph(graph_text);
    text plain = {0};
    assert_ok(signature_print_plain(g, NULL, &plain));
    const engine_contents contents = {.graph = g,
                                      .signature = signature_text ? signature_text : plain.chars,
                                      .states = states,
                                      .state_count = state_count};
    bytes file = {0};
    const destination to = into_bytes(&file);
    assert_ok(engine_save(&contents, &to));
    text_free(&plain);
    graph_destroy(g);
    return file;
}

char *find_words(bytes file, const char *words) {
    size_t length = strlen(words);
    for (size_t at = 0; at + length <= file.size; at++) {
        if (memcmp(file.data + at, words, length) == 0)
            return file.data + at;
    }
    return NULL;
}
