/* What the batching rules for layers share: spellings, joined batches, and pixels. */
#include "passes/batch/layers.h"

#include <string.h>

enum { LAYER_OPERANDS_MAX = 6 };

bool batch_spelling(batcher *b, value n, const batched *in, batched *out, spelling_fn *spell) {
    graph *example = graph_region(b->to);
    value operands[LAYER_OPERANDS_MAX];
    for (int i = 0; i < n->is.operand_count; i++)
        operands[i] = graph_input(example, in[i].type, NULL);
    operation what = n->is;
    what.operands = operands;
    if (!graph_failed(example))
        graph_output(example, spell(example, &what));
    if (!graph_failed(example))
        batch_region(b, example, in, out);
    out->type = n->type;
    return true;
}

value emit_again(graph *g, value n, const value *operands) {
    operation what = n->is;
    what.operands = operands;
    return graph_emit(g, &what);
}

bool batch_along_first_axis(batcher *b, value n, const batched *in, batched *out, int joined) {
    bool fits = batch_ragged_axes(b, n->type) <= 1;
    for (int i = 0; i < n->is.attr_count; i++)
        fits = fits && !batch_is_ragged(b, n->is.attrs[i]);
    for (int i = 0; i < n->is.operand_count; i++)
        fits = fits && (i < joined ? batch_ragged_axes(b, in[i].type) <= 1 : !in[i].is_batched);
    if (!fits)
        return false;
    value operands[LAYER_OPERANDS_MAX];
    for (int i = 0; i < n->is.operand_count; i++)
        operands[i] = i < joined ? lay(b, in[i], axes_of(1)) : in[i].data;
    *out = unlay(b, n->type, emit_again(b->to, n, operands), axes_of(1));
    return true;
}

value emit_mean_over(graph *g, value x, uint32_t axes) {
    if (graph_failed(g))
        return x;
    const axis_list list = axes_of(axes);
    dim along[RANK_MAX];
    for (int i = 0; i < list.count; i++)
        along[i] = list.axes[i];
    const dim count = size_apply(g->sizes, SIZE_LARGER, axes_size(g, x->type, list), 1);
    return emit_div(g, emit_reduce(g, OP_SUM, x, along, list.count),
                    emit_size(g, x->type.dtype, count));
}

pixel_space pixels_of(batcher *b, type images) {
    const uint32_t counted = all_axes(images) & ~(1U << IMAGE_CHANNELS);
    pixel_space space = {.axes = axes_then(axes_of(batch_ragged_axes(b, images)), counted)};
    memcpy(space.shape, images.shape, sizeof space.shape);
    space.size = axes_size(b->to, images, space.axes);
    return space;
}

static type type_of_space(const pixel_space *space) {
    return (type){RUSH_I64, IMAGE_RANK, space->shape};
}

value lay_pixels(batcher *b, batched x) {
    return lay(b, x, pixels_of(b, x.type).axes);
}

batched unlay_pixels(batcher *b, type t, value pixels) {
    return unlay(b, t, pixels, pixels_of(b, t).axes);
}

void find_pixel_coordinates(batcher *b, const pixel_space *space, value *coordinates) {
    find_coordinates(b, type_of_space(space), space->axes, coordinates);
}

value pixel_index(batcher *b, const pixel_space *space, dim rows, const value *coordinates) {
    return flat_index(b, rows, type_of_space(space), space->axes, coordinates,
                      batch_starts(b, space->size));
}

value add_at_pixels(batcher *b, const pixel_space *space, dim spare, value index, value taken) {
    graph *g = b->to;
    const dim shape[] = {size_add(g, batch_total(b, space->size), spare),
                         space->shape[IMAGE_CHANNELS]};
    return emit_take_gradient(g, (type){taken->type.dtype, 2, shape}, index, 0, taken);
}
