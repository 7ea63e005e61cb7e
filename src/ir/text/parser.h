/* The parser's state, and its pieces below the level of a statement. */
#ifndef RUSH_IR_TEXT_PARSER_H
#define RUSH_IR_TEXT_PARSER_H

#include "ir/graph.h"

/* A piece of the source. */
typedef struct word {
    const char *start;
    size_t length;
} word;

/* Two arguments for "%.*s", cutting a long word short. */
#define WORD_ARGUMENTS(w) (int)((w).length < 64 ? (w).length : 64), (w).start

/* A value of one graph or region, or a symbol if `scope` is NULL. */
typedef struct definition {
    const graph *scope;
    word name;
    value value;
    dim symbol;
} definition;

typedef struct parser {
    const char *start, *at, *end;
    int open_brackets; /* inside round or square ones, a line's end is only a space */
    int nesting;       /* of the size being read */
    graph *root;
    arena scratch;
    constant_finder find_constant; /* NULL outside an engine file */
    void *finder_context;

    definition *definitions; /* open addressing */
    size_t definition_count, definition_slots;
} parser;

/* Fails with "line 3, column 7: ...". */
status parser_fail(const parser *p, const char *where, status code, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* Fails, saying what was expected and what is there. */
status parser_expected(parser *p, const char *what);

/* The builder's remembered error, if there is one, placed at `where`. */
status parser_check(parser *p, const char *where);

/* Skips spaces and comments, and gives the position reached. */
const char *parser_skip(parser *p);

/* The next character, or 0 at the end. */
char parser_peek(parser *p);

/* Each takes what it names if that comes next. */
bool accept_mark(parser *p, const char *mark);
bool accept_keyword(parser *p, const char *keyword);
bool accept_line_end(parser *p);
word accept_name(parser *p);    /* letters, digits and underscores; empty if there are none */
word accept_element(parser *p); /* the same with signs and points */

bool word_is(word w, const char *string);

status expect_mark(parser *p, const char *mark);

/* Reads `open`, then items apart by commas, then `close`; a last comma is allowed. */
typedef status (*item_reader)(parser *p, void *context);
status parse_list(parser *p, const char *open, const char *close, item_reader read, void *context);

status parse_element(parser *p, dtype t, void *element);

/* The string and the shape live in `scratch`. */
status parse_string(parser *p, const char **result);
status parse_type(parser *p, type *result);

/* A lone symbol comes back as it is, and anything else simplified. */
status parse_size(parser *p, dim *result);

/* NULL if there is none. */
const definition *find_definition(const parser *p, const graph *scope, word name);
status add_definition(parser *p, definition d);

#endif
