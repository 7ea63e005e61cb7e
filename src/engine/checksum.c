/* XXH64, and sharing the blocks of a checksum among threads. */
#include "engine/checksum.h"

#include "cpu/cpu.h"

#include <stdatomic.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read and hashed as they lie");

enum { LANES = 4, STRIPE = LANES * sizeof(uint64_t) };

static const uint64_t prime1 = 0x9e3779b185ebca87U;
static const uint64_t prime2 = 0xc2b2ae3d27d4eb4fU;
static const uint64_t prime3 = 0x165667b19e3779f9U;
static const uint64_t prime4 = 0x85ebca77c2b2ae63U;
static const uint64_t prime5 = 0x27d4eb2f165667c5U;

static inline uint64_t rotate_left(uint64_t x, int bits) {
    return x << bits | x >> (64 - bits);
}

static inline uint64_t word_at(const unsigned char *at, size_t size) {
    uint64_t word = 0;
    memcpy(&word, at, size);
    return word;
}

static inline uint64_t absorb(uint64_t lane, uint64_t word) {
    return rotate_left(lane + word * prime2, 31) * prime1;
}

static uint64_t hash_stripes(const unsigned char *at, size_t count, uint64_t seed) {
    static const int rotations[LANES] = {1, 7, 12, 18};
    uint64_t lanes[LANES] = {seed + prime1 + prime2, seed + prime2, seed, seed - prime1};
    for (; count > 0; count--, at += STRIPE) {
        for (int i = 0; i < LANES; i++)
            lanes[i] = absorb(lanes[i], word_at(at + 8 * i, 8));
    }
    uint64_t hash = 0;
    for (int i = 0; i < LANES; i++)
        hash += rotate_left(lanes[i], rotations[i]);
    for (int i = 0; i < LANES; i++)
        hash = (hash ^ absorb(0, lanes[i])) * prime1 + prime4;
    return hash;
}

uint64_t xxh64(const void *bytes, size_t size, uint64_t seed) {
    const unsigned char *all = bytes;
    uint64_t hash =
        size + (size >= STRIPE ? hash_stripes(all, size / STRIPE, seed) : seed + prime5);
    size_t at = size / STRIPE * STRIPE;
    for (; size - at >= 8; at += 8)
        hash = rotate_left(hash ^ absorb(0, word_at(all + at, 8)), 27) * prime1 + prime4;
    for (; size - at >= 4; at += 4)
        hash = rotate_left(hash ^ word_at(all + at, 4) * prime1, 23) * prime2 + prime3;
    for (; at < size; at++)
        hash = rotate_left(hash ^ all[at] * prime5, 11) * prime1;
    hash = (hash ^ hash >> 33) * prime2;
    hash = (hash ^ hash >> 29) * prime3;
    return hash ^ hash >> 32;
}

typedef struct job {
    const checked_reader *reader; /* NULL if the bytes are there already */
    size_t first_block;
    char *bytes;
    size_t size;
    _Atomic uint64_t sum;
    atomic_bool failed;
} job;

static status sum_share(job *j, size_t share, size_t shares) {
    const checked_reader *r = j->reader;
    size_t blocks = (j->size + CHECKSUM_BLOCK - 1) / CHECKSUM_BLOCK;
    for (size_t block = blocks * share / shares; block < blocks * (share + 1) / shares; block++) {
        size_t at = block * CHECKSUM_BLOCK;
        size_t size = j->size - at < CHECKSUM_BLOCK ? j->size - at : CHECKSUM_BLOCK;
        if (r)
            TRY(source_read(r->from, r->start + r->done + at, size, j->bytes + at));
        j->sum += xxh64(j->bytes + at, size, j->first_block + block);
    }
    return RUSH_OK;
}

static void run_share(const void *params, int64_t share, int64_t shares) {
    job *j = (job *)params;
    if (sum_share(j, (size_t)share, (size_t)shares) != RUSH_OK)
        j->failed = true;
}

static status run_job(job *j) {
    if (j->size > CHECKSUM_BLOCK) {
        cpu_share_out(run_share, j);
        if (!j->failed)
            return RUSH_OK;
        /* A message stays with its own thread, so this one meets the failure for itself. */
        j->sum = 0;
    }
    return sum_share(j, 0, 1);
}

uint64_t checksum_of(const void *bytes, size_t size) {
    job j = {.bytes = (char *)bytes, .size = size};
    (void)run_job(&j);
    return j.sum;
}

status checksum_read(checked_reader *r, size_t size, void *to) {
    job j = {.reader = r, .first_block = r->done / CHECKSUM_BLOCK, .bytes = to, .size = size};
    TRY(run_job(&j));
    r->done += size;
    r->sum += j.sum;
    return RUSH_OK;
}

void checksum_spell(uint64_t checksum, char digits[CHECKSUM_DIGITS]) {
    for (int i = CHECKSUM_DIGITS - 1; i >= 0; i--, checksum >>= 4)
        digits[i] = "0123456789abcdef"[checksum & 0xf];
}

bool checksum_matches(uint64_t checksum, const char *spelling) {
    char digits[CHECKSUM_DIGITS + 1] = "";
    checksum_spell(checksum, digits);
    return spelling && strcmp(spelling, digits) == 0;
}
