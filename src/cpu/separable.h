/* A depthwise convolution run as one with the plain one before it, the pointwise one after it, or
 * both, for the files that plan and run that. */
#ifndef RUSH_CPU_SEPARABLE_H
#define RUSH_CPU_SEPARABLE_H

#include "cpu/conv.h"

/* A convolution on either side of the depthwise one. */
typedef struct side_product {
    product of; /* with no rows if there is none */
    int64_t width, piece_depth, piece_columns;
    int64_t panels_at; /* where live weights are packed */
} side_product;

typedef struct separable {
    side_product front, back;

    conv_shape shape; /* the depthwise convolution's, as are the rest */
    view x;           /* unless there is a front */
    place y;          /* unless there is a back */
    place weights;
    int64_t tap_stride, channel_stride;
    finishing finishing;

    /* An item of the work is a band of an image's rows, in a slice of the channels. With a back,
     * there is one slice. */
    int64_t slice;
    sharing bands; /* of the rows of the depthwise result */
    sharing work;  /* of the items: [slice, image, band] */

    /* The front's rows take turns in a ring, so a band finds the last one's lowest rows there. */
    int64_t ring_rows, pixel_stride;

    /* Floats into local memory. */
    int64_t ring_at, band_at, taps_at, rows_at, depths_at, rest_at;
} separable;

static inline bool is_present(const side_product *side) {
    return side->of.rows > 0;
}

/* The rows that a window spans. */
static inline int64_t conv_reach(const conv_axis *a) {
    return (a->window - 1) * a->dilation + 1;
}

task_fn separable_task;
opening_fn separable_opening;

#endif
