/* Scalar kernels for f64 and i64, with the contracts of their f32 fellows in kernels.h. */
#ifndef RUSH_CPU_SCALAR_KERNELS_H
#define RUSH_CPU_SCALAR_KERNELS_H

#include "cpu/kernels.h"

/* Every operator. A truth value, whether a result or where's condition, is an f32. */
bool scalar_map(const tile_job *job);

void scalar_fold(const fold_job *job, dtype t);
void scalar_blend(const blend_job *job, dtype t);

/* For f32 too. */
void scalar_find_in_window(const window_job *job, dtype t);
void scalar_add_at_maximum(const unpool_job *job, dtype t);

/* For f64. */
void scalar_add_moments(const moments_job *job);
void scalar_normalize(const norm_job *job);
void scalar_normalize_group(const norm_job *job);

#endif
