/* The tiles for bf16 and i8 weights with AMX.
 *
 * Every register is 16 rows of 16 words. Registers 0 to 3 hold 32 x 32 sums, 4 and 5 the upper and
 * lower rows of the left operand, and 6 and 7 the two halves of a panel. So each load serves two
 * multiplications. The intrinsics take those numbers only as literals. */
#include "cpu/kernels/narrow.h"

enum { SIDE = 16, AMX_ROWS = 2 * SIDE, AMX_VECTORS = 2, AMX_COLUMNS = AMX_VECTORS * SIDE };
enum { STEP_BYTES = AMX_COLUMNS * WORD_BYTES };

/* A piece of a panel is at most 32 KB, and stays in the first-level cache while the left operand
 * streams past it. The second level could not deliver both. */
enum { AMX_BLOCK_STEPS = 256, AMX_BLOCK_ROWS = 256 };

_Static_assert((int)FETCH_STEPS == SIDE, "a register of weights is loaded after each fetch");

/* What ldtilecfg reads. It faults unless all that is unused is zero. */
typedef struct configuration {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} configuration;

_Static_assert(sizeof(configuration) == 64, "ldtilecfg reads 64 bytes");

/* Other libraries configure the registers of the same threads, so each task does so afresh. */
static void configure(void) {
    /* Static, since GCC's intrinsic says that it reads only the first eight bytes. */
    static const configuration all_whole = {.palette = 1,
                                            .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                            .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&all_whole);
}

/* Spares the system 8 KB at each switch of threads, and lets the core sleep deeply. */
static void release(void) {
    _tile_release();
}

#define MULTIPLY_ADD(sums, a, b)        \
    do {                                \
        if (left == ROW_BF16)           \
            _tile_dpbf16ps(sums, a, b); \
        else                            \
            _tile_dpbusd(sums, a, b);   \
    } while (0)

ALWAYS_INLINE void sum_tile(const panel_product *p, row_form left, int64_t row, bool has_lower,
                            vec *sums) {
    const int64_t stride = p->a_stride;
    const char *a = p->a + row * stride;
    const uint32_t *weights = p->panel;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t steps = p->steps; steps > 0; steps -= SIDE) {
        _tile_stream_loadd(4, a, stride);
        _tile_loadd(6, weights, STEP_BYTES);
        MULTIPLY_ADD(0, 4, 6);
        _tile_loadd(7, weights + SIDE, STEP_BYTES);
        MULTIPLY_ADD(1, 4, 7);
        if (has_lower) {
            _tile_stream_loadd(5, a + SIDE * stride, stride);
            MULTIPLY_ADD(2, 5, 6);
            MULTIPLY_ADD(3, 5, 7);
        }
        fetch_some(p->ahead);
        a += SIDE * WORD_BYTES;
        weights += SIDE * AMX_COLUMNS;
    }
    _tile_stored(0, sums, STEP_BYTES);
    _tile_stored(1, sums + 1, STEP_BYTES);
    if (has_lower) {
        _tile_stored(2, sums + SIDE * AMX_VECTORS, STEP_BYTES);
        _tile_stored(3, sums + SIDE * AMX_VECTORS + 1, STEP_BYTES);
    }
}

ALWAYS_INLINE void multiply_panel(const panel_product *p, row_form left) {
    /* GCC's loads of registers do not say that they read memory. */
    __asm__ volatile("" ::: "memory");
    for (int64_t row = 0; row < p->rows; row += AMX_ROWS) {
        const int64_t rows = smaller_of(AMX_ROWS, p->rows - row);
        vec sums[AMX_ROWS * AMX_VECTORS];
        fetch_result(p, row, rows, AMX_VECTORS);
        if (rows > SIDE)
            sum_tile(p, left, row, true, sums);
        else
            sum_tile(p, left, row, false, sums);
        store_sums(p, left, sums, AMX_VECTORS, row, rows);
    }
}

static void multiply_bf16(const panel_product *p) {
    multiply_panel(p, ROW_BF16);
}

static void multiply_i8(const panel_product *p) {
    multiply_panel(p, ROW_LEVELS_U8);
}

#define AMX_TILE                                                                      \
    .rows = AMX_ROWS, .columns = AMX_COLUMNS, .row_unit = SIDE, .step_unit = SIDE,    \
    .block_steps = AMX_BLOCK_STEPS, .block_rows = AMX_BLOCK_ROWS, .begin = configure, \
    .end = release

/* Their speeds are half of the peak, which is about what the caches allow. */
const narrow_tile bf16_tile_amx = {AMX_TILE, .dtype = RUSH_BF16, .left = ROW_BF16, .speed = 8,
                                   .multiply = multiply_bf16};
const narrow_tile i8_tile_amx = {AMX_TILE, .dtype = RUSH_I8, .left = ROW_LEVELS_U8, .speed = 16,
                                 .multiply = multiply_i8};
