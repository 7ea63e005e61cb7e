/* Writing reports: JSON for programs, and names and types for people. */
#ifndef RUSH_CLI_REPORT_H
#define RUSH_CLI_REPORT_H

#include "base/text.h"

/* ---- JSON ----
 *
 * Each of these adds a member to the object that is open, or with a NULL key an item to the array.
 */

/* `bracket` is '{' or '['. */
void put_open(text *out, const char *key, char bracket);
void put_close(text *out, char bracket);

void put_string(text *out, const char *key, const char *string);
void put_integer(text *out, const char *key, int64_t x);
void put_real(text *out, const char *key, double x);         /* null unless it is finite */
void put_word(text *out, const char *key, const char *word); /* true, false or null */

/* The members "name", "dtype" and "shape". A size that is not a number is its expression over the
 * symbols of `g`. */
void put_spec(text *out, const rush_graph *g, const rush_spec *spec);

/* The member "hosts": the names of the operators that the engine leaves to PyTorch. */
void put_hosts(text *out, const rush_engine *e);

/* ---- Text ---- */

/* Control characters are escaped, so that a name in a file cannot command the terminal. */
void show_string(text *out, const char *string);

/* Indents and pads a table's first column. */
void show_label(text *out, const char *name, size_t width);

/* As in "f32[batch, 3]". */
void show_type(text *out, const rush_graph *g, const rush_spec *spec);

/* As in "46.8 MB". */
void show_bytes(text *out, int64_t bytes);

static inline rush_spec spec_of(const char *name, const rush_tensor *t) {
    return (rush_spec){name, t->dtype, t->rank, t->shape};
}

#endif
