/* What the tests of files share: a scratch directory, and whole files as bytes. */
#ifndef RUSH_TESTS_ENGINE_SUPPORT_H
#define RUSH_TESTS_ENGINE_SUPPORT_H

#include "engine/engine.h"
#include "support.h"

/* cmocka's setup and teardown: work in a new, empty directory, and then remove it. */
int enter_scratch(void **state);
int leave_scratch(void **state);

#define SCRATCH_TEST(name) cmocka_unit_test_setup_teardown(name, enter_scratch, leave_scratch)

int count_entries(const char *directory);

/* Give `data` to free(). It ends where its heap block does, so that a sanitizer sees an overrun. */
typedef struct bytes {
    char *data;
    size_t size;
} bytes;

bytes read_file(const char *path);
void write_file(const char *path, const void *data, size_t size);

/* Saves into a zeroed `result`. */
destination into_bytes(bytes *result);

/* A safetensors file with that header, and `data_size` bytes that count up from 1. */
bytes container_of(const char *header, size_t data_size);

/* Saves the text form with that signature, or with the plain one if it is NULL. */
bytes engine_of(const char *graph_text, const char *signature_text, const tensor *states,
                size_t state_count);

/* Where the words first appear in the file, or NULL. */
char *find_words(bytes file, const char *words);

#endif
