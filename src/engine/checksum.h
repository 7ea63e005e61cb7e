/* The checksum of engine files: XXH64 of each block, seeded with the block's number, summed. */
#ifndef RUSH_ENGINE_CHECKSUM_H
#define RUSH_ENGINE_CHECKSUM_H

#include "engine/storage.h"

/* A block is hashed while it is still in the second-level cache. */
enum { CHECKSUM_BLOCK = 1 << 18, CHECKSUM_DIGITS = 16 };

uint64_t xxh64(const void *bytes, size_t size, uint64_t seed);

/* This and the next use the default count of threads. */
uint64_t checksum_of(const void *bytes, size_t size);

/* The checksum of a range of a source, so far. */
typedef struct checked_reader {
    const source *from;
    uint64_t start;
    size_t done; /* a multiple of the block, until the last read */
    uint64_t sum;
} checked_reader;

status checksum_read(checked_reader *r, size_t size, void *to);

/* Lower-case hexadecimal, not terminated. */
void checksum_spell(uint64_t checksum, char digits[CHECKSUM_DIGITS]);

/* Whether the string, which may be NULL, is that spelling. */
bool checksum_matches(uint64_t checksum, const char *spelling);

#endif
