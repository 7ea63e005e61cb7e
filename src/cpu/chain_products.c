/* Folds a product into the sum or product that follows it in a chain, which saves a pass. */
#include "cpu/chain.h"

static bool is_read_from(const chain *c, const cell *start, int read) {
    for (const cell *each = start; each < c->cells + c->cell_count; each++)
        for (int i = 0; each->kernel && i < TILE_INPUTS; i++)
            if (each->inputs[i] == read)
                return true;
    return false;
}

/* `reader` is the kernel next after `product`, so nothing has written over the factors. */
static bool may_fold(const chain *c, const kernel_table *k, int product, const cell *reader) {
    const cell *p = &c->cells[product];
    if (p->kernel != k->map || p->op != OP_MUL || p->home != HOME_TEMPORARY)
        return false;
    if (reader->kernel != k->map || (reader->op != OP_ADD && reader->op != OP_MUL))
        return false;
    /* A product that is broadcast is better computed once. */
    if (!p->by_column || p->by_row != reader->by_row)
        return false;
    bool reads_once = (reader->inputs[0] == product) != (reader->inputs[1] == product);
    return reads_once && !is_read_from(c, reader + 1, product);
}

static void fold(chain *c, const kernel_table *k, int product, cell *reader) {
    cell *p = &c->cells[product];
    int first = c->cells[p->inputs[0]].by_column ? 0 : 1;
    reader->inputs[2] = reader->inputs[reader->inputs[0] == product];
    reader->inputs[0] = p->inputs[first];
    reader->inputs[1] = p->inputs[1 - first];
    reader->kernel = k->map_product;
    *p = (cell){.home = HOME_CONSTANT}; /* which takes neither time nor memory */
}

void chain_fold_products(chain *c, const kernel_table *k) {
    int previous = -1;
    for (int i = 0; i < c->cell_count; i++) {
        if (!c->cells[i].kernel)
            continue;
        if (previous >= 0 && may_fold(c, k, previous, &c->cells[i]))
            fold(c, k, previous, &c->cells[i]);
        previous = i;
    }
}
