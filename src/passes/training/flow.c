/* Dinic's algorithm: saturates all the shortest paths, until the sink cannot be reached. */
#include "passes/training/flow.h"

enum { NO_EDGE = -1, UNREACHED = -1 };

/* Edges come in pairs, so that the reverse of edge e is e ^ 1. */
typedef struct flow_edge {
    int to;
    int next; /* from the same vertex */
    int64_t room;
} flow_edge;

typedef struct vertex {
    int first_edge;
    int untried; /* the first edge that may still lead to the sink in this round */
    int distance;
} vertex;

typedef struct solver {
    flow_edge *edges;
    vertex *vertices;
    int vertex_count;
    int *list; /* a queue of vertices, or a path of edges */
} solver;

void network_add(network *n, int from, int to, int64_t capacity) {
    n->failed = n->failed || n->edge_count >= INT32_MAX - 2 ||
                !memory_reserve(&n->edges, &n->edge_capacity, n->edge_count + 2, sizeof *n->edges);
    if (n->failed)
        return;
    n->edges[n->edge_count++] = (flow_edge){.to = to, .room = capacity};
    n->edges[n->edge_count++] = (flow_edge){.to = from};
}

/* Whether the sink can be reached along edges that have room. */
static bool measure_distances(const solver *s) {
    for (int v = 0; v < s->vertex_count; v++) {
        s->vertices[v].distance = v == FLOW_SOURCE ? 0 : UNREACHED;
        s->vertices[v].untried = s->vertices[v].first_edge;
    }
    s->list[0] = FLOW_SOURCE;
    for (int head = 0, tail = 1; head < tail; head++) {
        const vertex *from = &s->vertices[s->list[head]];
        for (int e = from->first_edge; e != NO_EDGE; e = s->edges[e].next) {
            vertex *to = &s->vertices[s->edges[e].to];
            if (s->edges[e].room > 0 && to->distance == UNREACHED) {
                to->distance = from->distance + 1;
                s->list[tail++] = s->edges[e].to;
            }
        }
    }
    return s->vertices[FLOW_SINK].distance != UNREACHED;
}

/* Sends all that the path takes, and returns how many of its edges come before the first full one.
 */
static int send_along_path(const solver *s, int length) {
    int narrowest = 0;
    for (int i = 1; i < length; i++)
        if (s->edges[s->list[i]].room < s->edges[s->list[narrowest]].room)
            narrowest = i;
    int64_t amount = s->edges[s->list[narrowest]].room;
    for (int i = 0; i < length; i++) {
        s->edges[s->list[i]].room -= amount;
        s->edges[s->list[i] ^ 1].room += amount;
    }
    return narrowest;
}

static bool leads_on(const solver *s, const vertex *from, int e) {
    return s->edges[e].room > 0 && s->vertices[s->edges[e].to].distance == from->distance + 1;
}

static void saturate_shortest_paths(const solver *s) {
    for (int length = 0; length >= 0;) {
        int end = length > 0 ? s->edges[s->list[length - 1]].to : FLOW_SOURCE;
        if (end == FLOW_SINK) {
            length = send_along_path(s, length);
            continue;
        }
        vertex *v = &s->vertices[end];
        while (v->untried != NO_EDGE && !leads_on(s, v, v->untried))
            v->untried = s->edges[v->untried].next;
        if (v->untried != NO_EDGE) {
            s->list[length++] = v->untried;
        } else {
            v->distance = UNREACHED;
            length--;
        }
    }
}

static void solve(const solver *s, int edge_count, bool *source_side) {
    for (int v = 0; v < s->vertex_count; v++)
        s->vertices[v].first_edge = NO_EDGE;
    for (int e = 0; e < edge_count; e++) {
        vertex *from = &s->vertices[s->edges[e ^ 1].to];
        s->edges[e].next = from->first_edge;
        from->first_edge = e;
    }
    while (measure_distances(s))
        saturate_shortest_paths(s);
    for (int v = 0; v < s->vertex_count; v++)
        source_side[v] = s->vertices[v].distance != UNREACHED;
}

status network_cut(network *n, bool *source_side) {
    if (n->failed)
        return fail(RUSH_NO_MEMORY, "out of memory while choosing what to save");
    solver s = {n->edges, memory_new((size_t)n->vertex_count, sizeof(vertex)), n->vertex_count,
                memory_new((size_t)n->vertex_count, sizeof(int))};
    bool allocated = s.vertices && s.list;
    if (allocated)
        solve(&s, (int)n->edge_count, source_side);
    memory_free(s.vertices);
    memory_free(s.list);
    return allocated ? RUSH_OK : RUSH_NO_MEMORY;
}

void network_free(network *n) {
    memory_free(n->edges);
    *n = (network){0};
}
