/* The pieces of the text form that the dot form shows too. */
#ifndef RUSH_IR_TEXT_PRINT_H
#define RUSH_IR_TEXT_PRINT_H

#include "ir/graph.h"

/* "f32[n, 3]" */
void type_print(const sizes *s, type t, text *out);

/* The attributes and then the reals, with commas between. */
void attributes_print(const sizes *s, const operation *is, text *out);

#endif
