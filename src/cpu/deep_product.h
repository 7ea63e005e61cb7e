/* Products that are better cut along their depth than across their result. */
#ifndef RUSH_CPU_DEEP_PRODUCT_H
#define RUSH_CPU_DEEP_PRODUCT_H

#include "cpu/product.h"

bool product_is_deep(const product *p);

/* The rows of the result adjoin. */
void plan_deep_product(planning *p, const product *what);

#endif
