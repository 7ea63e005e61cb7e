/* What the batching rules for layers share. */
#ifndef RUSH_PASSES_BATCH_LAYERS_H
#define RUSH_PASSES_BATCH_LAYERS_H

#include "passes/batch/movement.h"
#include "passes/grad/spelling.h"

/* Writes `n` for one example in simpler operators, and batches those. The spelling may leave no
 * guard. Returns true, as a rule does. */
bool batch_spelling(batcher *b, value n, const batched *in, batched *out, spelling_fn *spell);

/* The operator of `n`, with its attributes, on other operands. */
value emit_again(graph *g, value n, const value *operands);

/* If it can, applies `n` once with the examples joined along the first axis of its result and of
 * its first `joined` operands. No other size of `n` may be ragged, nor any other operand batched.
 */
bool batch_along_first_axis(batcher *b, value n, const batched *in, batched *out, int joined);

/* The mean over a set of axes, which stay with size 1. It is 0 if they are empty. */
value emit_mean_over(graph *g, value x, uint32_t axes);

/* Images are [N, C, H, W]. A *pixel* is a row of C, and the pixels of all examples lie end to end.
 */
enum { IMAGE_BATCH, IMAGE_CHANNELS, IMAGE_HEIGHT, IMAGE_WIDTH, IMAGE_RANK };

/* The pixels of some images. */
typedef struct pixel_space {
    dim shape[IMAGE_RANK];
    axis_list axes; /* the order in which they count: the ragged axes first, so that none moves */
    dim size;       /* how many one example has */
} pixel_space;

pixel_space pixels_of(batcher *b, type images);

/* To and from [pixels, C]. */
value lay_pixels(batcher *b, batched x);
batched unlay_pixels(batcher *b, type t, value pixels);

/* Fills in each pixel's coordinates, by axis. */
void find_pixel_coordinates(batcher *b, const pixel_space *space, value *coordinates);

/* Which of all the pixels lie at the coordinates, which are for a row space of size `rows`. */
value pixel_index(batcher *b, const pixel_space *space, dim rows, const value *coordinates);

/* The transpose of taking pixels: [pixels of `space`, C], with `spare` more rows at the end. */
value add_at_pixels(batcher *b, const pixel_space *space, dim spare, value index, value taken);

#endif
