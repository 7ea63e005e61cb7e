/* Finds the ragged batches among an engine's inputs, and makes up valid offsets for them. */
#include "ragged.h"

#include <math.h>
#include <string.h>

static bool are_offsets_of(const rush_spec *offsets, const rush_spec *values) {
    static const char suffix[] = ".offsets";
    size_t length = strlen(values->name);
    if (offsets->dtype != RUSH_I64 || offsets->rank != 1 || values->rank < 1 ||
        strncmp(offsets->name, values->name, length) != 0 ||
        strncmp(offsets->name + length, suffix, sizeof suffix - 1) != 0)
        return false;
    const char *axis = offsets->name + length + sizeof suffix - 1;
    return axis[strspn(axis, ".0123456789")] == '\0';
}

size_t ragged_axis_count(const inputs *all, size_t index) {
    size_t count = 0;
    while (index + 1 + count < all->count &&
           are_offsets_of(&all->items[index + 1 + count].spec, &all->items[index].spec))
        count++;
    return count;
}

static int64_t example_count(const input *offsets) {
    return offsets->value.layout.shape[0] - 1;
}

/* As a double, which cannot wrap round. */
static double size_of_example(const input *offsets, int64_t example) {
    const int64_t *at = offsets->value.data;
    int64_t stride = offsets->value.layout.strides[0];
    return (double)at[(example + 1) * stride] - (double)at[example * stride];
}

int64_t ragged_rows(const input *offsets, size_t axis_count) {
    for (size_t axis = 0; axis < axis_count; axis++) {
        if (!offsets[axis].value.data || example_count(&offsets[axis]) != example_count(offsets))
            return -1;
    }
    double total = 0;
    for (int64_t example = 0; example < example_count(offsets); example++) {
        double rows = 1;
        for (size_t axis = 0; axis < axis_count; axis++)
            rows *= size_of_example(&offsets[axis], example);
        total += rows;
    }
    return total >= 0 && total < 0x1p53 ? (int64_t)total : -1;
}

/* The size of the first of some axes that hold these rows, and are as near to a cube as can be. */
static int64_t first_size(int64_t rows, size_t axis_count) {
    if (axis_count == 1 || rows == 0)
        return rows;
    int64_t size = llround(pow((double)rows, 1 / (double)axis_count));
    while (rows % size != 0)
        size--;
    return size;
}

void ragged_share_rows(const input *values, size_t axis_count) {
    int64_t total = values->value.layout.shape[0];
    for (size_t axis = 0; axis < axis_count; axis++) {
        const input *offsets = &values[1 + axis];
        int64_t count = example_count(offsets), *at = offsets->value.data;
        if (offsets->path || count < 0)
            continue;
        at[0] = 0;
        for (int64_t example = 0; example < count; example++) {
            int64_t rows = total / count + (example < total % count);
            for (size_t earlier = 0; earlier < axis && rows > 0; earlier++)
                rows /= first_size(rows, axis_count - earlier);
            at[example + 1] = at[example] + first_size(rows, axis_count - axis);
        }
    }
}
