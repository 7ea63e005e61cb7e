/* How elements and enumerations are spelt, shared by the printer and the parser. */
#ifndef RUSH_IR_TEXT_SPELLING_H
#define RUSH_IR_TEXT_SPELLING_H

#include "base/text.h"
#include "ir/ops.h"

/* The fewest digits that read back to the same bits, whatever the locale. */
void element_print(const void *element, dtype t, text *out);

/* False unless all of `word` spells a value that the dtype can hold. */
bool element_parse(const char *word, size_t length, dtype t, void *element);

/* The name of this value of an attribute; NULL if that is no enumeration, or has no such value. */
const char *attribute_word(opcode op, int attr, int64_t number);

#endif
