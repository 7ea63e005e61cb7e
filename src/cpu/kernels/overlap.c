/* Compares one box with many. Each step is rounded, so every instruction set keeps the same. */
#include "cpu/kernels/install.h"

ALWAYS_INLINE vec field(const overlap_job *job, int which, int64_t first, int64_t count) {
    return vec_load_up_to((const float *)job->others + which * job->stride + first, count);
}

ALWAYS_INLINE vec shared_extent(const overlap_job *job, const vec *box, int low, int high,
                                int64_t first, int64_t count) {
    vec start = vec_max_fast(box[low], field(job, low, first, count));
    vec end = vec_min_fast(box[high], field(job, high, first, count));
    return vec_max_fast(end - start, vec_zero());
}

ALWAYS_INLINE vec overlap(const overlap_job *job, const vec *box, int64_t first, int64_t count) {
    vec shared = shared_extent(job, box, BOX_LEFT, BOX_RIGHT, first, count) *
                 shared_extent(job, box, BOX_TOP, BOX_BOTTOM, first, count);
    return shared / (field(job, BOX_AREA, first, count) + box[BOX_AREA] - shared);
}

static bool overlaps_any(const overlap_job *job) {
    vec box[BOX_FIELDS];
    UNROLL
    for (int i = 0; i < BOX_FIELDS; i++)
        box[i] = vec_broadcast(((const float *)job->box)[i]);
    vec threshold = vec_broadcast((float)job->threshold);
    int64_t first = 0;
    for (; first + VEC_LANES <= job->count; first += VEC_LANES)
        if (mask_any(vec_less(threshold, overlap(job, box, first, VEC_LANES))))
            return true;
    int64_t rest = job->count - first;
    vec last = vec_select(mask_first(rest), overlap(job, box, first, rest), threshold);
    return mask_any(vec_less(threshold, last));
}

void KERNEL(install_overlap)(kernel_table *table) {
    table->overlaps_any = overlaps_any;
}
