/* Some tens of rows times a large live matrix that lies column by column, as a linear layer's does.
 */
#ifndef RUSH_CPU_TURNED_PRODUCT_H
#define RUSH_CPU_TURNED_PRODUCT_H

#include "cpu/product.h"

bool product_is_turned(const dense_kernels *k, const product *p);
void plan_turned_product(planning *p, const product *what);

#endif
