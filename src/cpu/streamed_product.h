/* Products of a few rows with a large matrix, as each token of generated text needs. */
#ifndef RUSH_CPU_STREAMED_PRODUCT_H
#define RUSH_CPU_STREAMED_PRODUCT_H

#include "cpu/product.h"

bool product_is_streamed(const dense_kernels *k, const product *p);
void plan_streamed_product(planning *p, const product *what);

#endif
