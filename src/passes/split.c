/* Cuts a graph at host, bind, if and while nodes, and finds what crosses each cut. */
#include "passes/split.h"

#include <stdlib.h>

/* What is known of one node. */
typedef struct crossing {
    int home;    /* the segment in which it stands */
    int seen_by; /* one more than the latest segment that listed it as incoming */
    bool leaves;
    int first_output; /* one more than the number of an output that is this node, or 0 */
} crossing;

typedef struct splitter {
    const graph *graph;
    arena *memory;
    crossing *nodes;
    int *next_output; /* chains the outputs that are one node, as first_output does */
    value *values;    /* room for a list of nodes */
    int *numbers;     /* room for a list of outputs */
} splitter;

bool node_is_native(value n) {
    opcode op = n->is.op;
    return op != OP_INPUT && op != OP_CONSTANT && op != OP_RESULT && !op_has(op, OP_SPLITS);
}

static int compare_ids(const void *a, const void *b) {
    return (*(const value *)a)->id - (*(const value *)b)->id;
}

static void mark_crossings(splitter *s, bool deliver) {
    const graph *g = s->graph;
    int home = 0;
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        s->nodes[id].home = home;
        home += op_has(n->is.op, OP_SPLITS);
        for (int i = 0; i < n->is.operand_count; i++) {
            crossing *operand = &s->nodes[n->is.operands[i]->id];
            operand->leaves |= operand->home != home;
        }
    }
    for (int i = g->output_count - 1; i >= 0; i--) {
        crossing *output = &s->nodes[g->outputs[i]->id];
        if (deliver) {
            s->next_output[i] = output->first_output;
            output->first_output = i + 1;
        } else {
            output->leaves = true;
        }
    }
}

static void note_read(splitter *s, segment *part, int index, value v) {
    crossing *read = &s->nodes[v->id];
    if ((node_is_native(v) && read->home == index) || read->seen_by == index + 1)
        return;
    read->seen_by = index + 1;
    s->values[part->incoming_count++] = v;
}

static status list_outputs(splitter *s, segment *part) {
    for (int id = part->control ? part->first : 0; id < part->end; id++) {
        bool mine = node_is_native(s->graph->nodes[id]) ? id >= part->first : !part->control;
        for (int next = s->nodes[id].first_output; mine && next; next = s->next_output[next - 1])
            s->numbers[part->output_count++] = next - 1;
    }
    part->outputs = arena_copy(s->memory, s->numbers, (size_t)part->output_count * sizeof(int));
    return part->outputs ? RUSH_OK : RUSH_NO_MEMORY;
}

static status list_incoming(splitter *s, segment *part, int index) {
    for (int id = part->first; id < part->end; id++) {
        value n = s->graph->nodes[id];
        for (int i = 0; node_is_native(n) && i < n->is.operand_count; i++)
            note_read(s, part, index, n->is.operands[i]);
    }
    for (int i = 0; i < part->output_count; i++)
        note_read(s, part, index, s->graph->outputs[part->outputs[i]]);
    qsort(s->values, (size_t)part->incoming_count, sizeof(value), compare_ids);
    part->incoming = arena_copy(s->memory, s->values, (size_t)part->incoming_count * sizeof(value));
    return part->incoming ? RUSH_OK : RUSH_NO_MEMORY;
}

static status list_outgoing(splitter *s, segment *part) {
    for (int id = part->first; id < part->end; id++)
        if (s->nodes[id].leaves && node_is_native(s->graph->nodes[id]))
            s->values[part->outgoing_count++] = s->graph->nodes[id];
    part->outgoing = arena_copy(s->memory, s->values, (size_t)part->outgoing_count * sizeof(value));
    return part->outgoing ? RUSH_OK : RUSH_NO_MEMORY;
}

static status describe_segments(splitter *s, segment *parts, int count) {
    const graph *g = s->graph;
    int id = 0;
    for (int index = 0; index < count; index++, id++) {
        segment *part = &parts[index];
        part->first = id;
        while (id < g->node_count && !op_has(g->nodes[id]->is.op, OP_SPLITS))
            id++;
        part->end = id;
        part->control = id < g->node_count ? g->nodes[id] : NULL;
        TRY(list_outputs(s, part));
        TRY(list_incoming(s, part, index));
        TRY(list_outgoing(s, part));
    }
    return RUSH_OK;
}

status split_graph(const graph *g, bool deliver, arena *memory, segment **segments, int *count) {
    *count = 1;
    for (int id = 0; id < g->node_count; id++)
        *count += op_has(g->nodes[id]->is.op, OP_SPLITS);
    *segments = arena_new(memory, (size_t)*count, sizeof(segment));

    arena scratch = {0};
    splitter s = {.graph = g, .memory = memory};
    s.nodes = arena_new(&scratch, (size_t)g->node_count, sizeof(crossing));
    s.values = arena_new(&scratch, (size_t)g->node_count, sizeof(value));
    s.next_output = arena_new(&scratch, (size_t)g->output_count, sizeof(int));
    s.numbers = arena_new(&scratch, (size_t)g->output_count, sizeof(int));
    status result = RUSH_NO_MEMORY;
    if (*segments && s.nodes && s.values && s.next_output && s.numbers) {
        mark_crossings(&s, deliver);
        result = describe_segments(&s, *segments, *count);
    }
    arena_free(&scratch);
    return result;
}
