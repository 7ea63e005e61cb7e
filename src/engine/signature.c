/* Reading a signature and checking it against its graph, and writing one for a plain graph. */
#include "engine/signature.h"

#include "engine/safetensors.h"

#include <inttypes.h>
#include <string.h>

static const char *const role_names[] = {
    [ROLE_ARGUMENT] = "argument", [ROLE_STATE] = "state", [ROLE_SEED] = "seed"};

static status wrong(const char *what, int index, const char *problem) {
    return fail(RUSH_BAD_FILE, "%s %d %s", what, index, problem);
}

static status find_list(const json *root, const char *key, int wanted, const json **first) {
    const json *list = json_member(root, key);
    if (!list || list->kind != JSON_ARRAY)
        return fail(RUSH_BAD_FILE, "it has no list of %s", key);
    if (list->count != (size_t)wanted)
        return fail(RUSH_BAD_FILE, "it has %zu %s, and the graph has %d", list->count, key, wanted);
    *first = list->first;
    return RUSH_OK;
}

static bool has_fixed_shape(type t) {
    bool fixed = true;
    for (int axis = 0; axis < t.rank; axis++)
        fixed = fixed && dim_is_number(t.shape[axis]);
    return fixed;
}

static status read_input(const json *item, int index, type t, signature *s) {
    const char *name = json_string(json_member(item, "name"));
    const char *role_name = json_string(json_member(item, "role"));
    if (!name || !role_name)
        return wrong("input", index, "lacks a name or a role");
    int role = ROLE_ARGUMENT;
    while (role <= ROLE_SEED && strcmp(role_names[role], role_name) != 0)
        role++;
    if (role > ROLE_SEED)
        return fail(RUSH_BAD_FILE, "input %d has the unknown role \"%s\"", index, role_name);
    if (role == ROLE_SEED && (t.dtype != RUSH_I64 || t.rank != 0))
        return wrong("input", index, "is a seed, and no i64 scalar");
    if (role == ROLE_STATE && !has_fixed_shape(t))
        return wrong("input", index, "is a state, and has a size that is not fixed");
    s->inputs[index] = (signature_input){.name = name, .role = (input_role)role, .writer = -1};
    s->state_count += role == ROLE_STATE;
    if (role == ROLE_ARGUMENT)
        s->arguments[s->argument_count++] = index;
    return RUSH_OK;
}

/* Symbolic sizes are left to each run. */
static bool may_replace(type new, type old) {
    bool same = new.dtype == old.dtype &&new.rank == old.rank;
    for (int axis = 0; same && axis < new.rank; axis++)
        same = new.shape[axis] == old.shape[axis] || !dim_is_number(new.shape[axis]) ||
               !dim_is_number(old.shape[axis]);
    return same;
}

static status read_output(const json *item, int index, const graph *g, signature *s) {
    const char *name = json_string(json_member(item, "name"));
    const json *writes = json_member(item, "writes");
    int64_t input = -1;
    if (!name)
        return wrong("output", index, "lacks a name, or has a zero byte in it");
    if (writes && writes->kind != JSON_NULL) {
        if (!json_natural(writes, &input) || input >= g->input_count ||
            s->inputs[input].role == ROLE_SEED)
            return wrong("output", index, "writes something that is no argument and no state");
        if (s->inputs[input].writer >= 0)
            return wrong("output", index, "writes an input that another writes");
        if (!may_replace(g->outputs[index]->type, g->inputs[input]->type))
            return wrong("output", index, "writes an input of another dtype or shape");
        if (s->inputs[input].role == ROLE_ARGUMENT && strcmp(name, s->inputs[input].name) != 0)
            return wrong("output", index, "writes an argument of another name");
        s->inputs[input].writer = index;
    }
    s->outputs[index] = (signature_output){.name = name, .writes = (int)input};
    if (input < 0 || s->inputs[input].role == ROLE_ARGUMENT)
        s->results[s->result_count++] = index;
    return RUSH_OK;
}

typedef status (*host_visitor)(void *context, value host);

static status visit_hosts(const graph *g, host_visitor visit, void *context) {
    for (int i = 0; i < g->node_count; i++) {
        value n = g->nodes[i];
        if (n->is.op == OP_HOST)
            TRY(visit(context, n));
        for (int r = 0; r < REGIONS_MAX && n->is.regions[r]; r++)
            TRY(visit_hosts(n->is.regions[r], visit, context));
    }
    return RUSH_OK;
}

static bool axes_fit(const signature_host *host, value n) {
    const axis_orders *operands = &host->operand_axes;
    const axis_orders *results = &host->result_axes;
    bool fit = (!operands->items || operands->count == (size_t)n->is.operand_count) &&
               (!results->items || results->count == (size_t)n->result_count);
    for (size_t i = 0; fit && i < operands->count; i++)
        fit = operands->items[i].rank <= n->is.operands[i]->type.rank;
    for (size_t i = 0; fit && i < results->count; i++)
        fit = results->items[i].rank <= n->results[i].rank;
    return fit;
}

static status mark_used(void *context, value host) {
    signature *s = context;
    int64_t id = host->is.attrs[0];
    if (id < 0 || id >= s->host_count)
        return fail(RUSH_BAD_FILE, "it lacks host %" PRId64 ", which the graph calls", id);
    s->hosts[id].is_used = true;
    return axes_fit(&s->hosts[id], host)
               ? RUSH_OK
               : wrong("host", (int)id, "has axes that do not fit its node");
}

static bool read_order(const json *list, axis_order *order) {
    if (list->kind != JSON_ARRAY || list->count > RANK_MAX)
        return false;
    bool is_taken[RANK_MAX] = {false};
    for (const json *item = list->first; item; item = item->next) {
        int64_t axis = 0;
        if (!json_natural(item, &axis) || axis >= (int64_t)list->count || is_taken[axis])
            return false;
        is_taken[axis] = true;
        order->axes[order->rank++] = (uint8_t)axis;
    }
    return true;
}

static status read_orders(const json *list, int id, arena *memory, axis_orders *orders) {
    if (!list)
        return RUSH_OK;
    if (list->kind != JSON_ARRAY)
        return wrong("host", id, "has axes that are no list");
    orders->items = arena_new(memory, list->count, sizeof *orders->items);
    if (!orders->items)
        return RUSH_NO_MEMORY;
    for (const json *item = list->first; item; item = item->next) {
        if (!read_order(item, &orders->items[orders->count++]))
            return wrong("host", id, "has axes that are no permutation");
    }
    return RUSH_OK;
}

static status read_hosts(const json *list, arena *memory, signature *s) {
    if (!list)
        return RUSH_OK;
    if (list->kind != JSON_ARRAY)
        return fail(RUSH_BAD_FILE, "its hosts are no list");
    s->hosts = arena_new(memory, list->count, sizeof *s->hosts);
    if (!s->hosts)
        return RUSH_NO_MEMORY;
    for (const json *item = list->first; item; item = item->next) {
        const char *name = json_string(json_member(item, "name"));
        if (!name)
            return wrong("host", s->host_count, "lacks a name");
        char *details = arena_new(memory, item->source_length + 1, 1);
        if (!details)
            return RUSH_NO_MEMORY;
        memcpy(details, item->source, item->source_length);
        int id = s->host_count++;
        signature_host *host = &s->hosts[id];
        *host = (signature_host){.name = name, .details = details};
        TRY(read_orders(json_member(item, "operand_axes"), id, memory, &host->operand_axes));
        TRY(read_orders(json_member(item, "result_axes"), id, memory, &host->result_axes));
    }
    return RUSH_OK;
}

static status check_distinct(const signature *s, int input_count, input_role role, arena *memory) {
    const char **names = arena_new(memory, (size_t)input_count, sizeof *names);
    if (!names)
        return RUSH_NO_MEMORY;
    size_t count = 0;
    for (int i = 0; i < input_count; i++) {
        if (s->inputs[i].role == role)
            names[count++] = s->inputs[i].name;
    }
    status code = check_names(names, count, role == ROLE_STATE ? "states" : "inputs");
    return code == RUSH_OK ? code : RUSH_BAD_FILE;
}

static status check_results_distinct(const signature *s, arena *memory) {
    const char **names = arena_new(memory, (size_t)s->result_count, sizeof *names);
    if (!names)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < s->result_count; i++)
        names[i] = s->outputs[s->results[i]].name;
    return check_names(names, (size_t)s->result_count, "outputs") == RUSH_OK ? RUSH_OK
                                                                             : RUSH_BAD_FILE;
}

static status read_signature(const char *json_text, const graph *g, arena *memory, signature *s) {
    *s = (signature){.inputs = arena_new(memory, (size_t)g->input_count, sizeof *s->inputs),
                     .outputs = arena_new(memory, (size_t)g->output_count, sizeof *s->outputs),
                     .arguments = arena_new(memory, (size_t)g->input_count, sizeof(int)),
                     .results = arena_new(memory, (size_t)g->output_count, sizeof(int))};
    if (!s->inputs || !s->outputs || !s->arguments || !s->results)
        return RUSH_NO_MEMORY;
    const json *root = NULL;
    const json *item = NULL;
    TRY(json_parse(json_text, strlen(json_text), memory, &root));
    TRY(find_list(root, "inputs", g->input_count, &item));
    for (int i = 0; item; item = item->next, i++)
        TRY(read_input(item, i, g->inputs[i]->type, s));
    TRY(check_distinct(s, g->input_count, ROLE_ARGUMENT, memory));
    TRY(check_distinct(s, g->input_count, ROLE_STATE, memory));
    TRY(find_list(root, "outputs", g->output_count, &item));
    for (int i = 0; item; item = item->next, i++)
        TRY(read_output(item, i, g, s));
    TRY(check_results_distinct(s, memory));
    TRY(read_hosts(json_member(root, "hosts"), memory, s));
    return visit_hosts(g, mark_used, s);
}

status signature_parse(const char *json_text, const graph *g, arena *memory, signature *result) {
    status code = read_signature(json_text, g, memory, result);
    if (code == RUSH_BAD_FILE)
        return fail(code, "the signature is wrong: %s", status_message());
    return code;
}

typedef struct host_names {
    const char **by_id; /* NULL where no node gives one */
    size_t count, capacity;
} host_names;

static status note_name(void *context, value host) {
    host_names *names = context;
    int64_t id = host->is.attrs[0];
    if (id < 0 || id >= PLAIN_HOSTS_MAX)
        return fail(RUSH_UNSUPPORTED, "a saved host node's id must be from 0 to %d, not %" PRId64,
                    PLAIN_HOSTS_MAX - 1, id);
    if (!memory_reserve((void *)&names->by_id, &names->capacity, (size_t)id + 1, sizeof(char *)))
        return RUSH_NO_MEMORY;
    while (names->count <= (size_t)id)
        names->by_id[names->count++] = NULL;
    const char *known = names->by_id[id];
    if (known && host->name && strcmp(known, host->name) != 0)
        return fail(RUSH_INVALID, "the hosts \"%s\" and \"%s\" have one id", known, host->name);
    names->by_id[id] = known ? known : host->name;
    return RUSH_OK;
}

/* Leaves the object open. Without a name, it takes one from its list and its place. */
static status print_named(const char *name, const char *list, size_t index, text *out) {
    if (name && !is_utf8(name))
        return fail(RUSH_INVALID, "the name of %s %zu is not UTF-8", list, index);
    text_append(out, "%s{\"name\":", index > 0 ? "," : "");
    if (name)
        json_append_string(out, name);
    else
        text_append(out, "\"%s.%zu\"", list, index);
    return RUSH_OK;
}

static status print_lists(const graph *g, const char *const *output_names, const host_names *hosts,
                          text *out) {
    text_append(out, "{\"inputs\":[");
    for (int i = 0; i < g->input_count; i++) {
        TRY(print_named(g->inputs[i]->name, "input", (size_t)i, out));
        text_append(out, ",\"role\":\"%s\"}", role_names[ROLE_ARGUMENT]);
    }
    text_append(out, "],\"outputs\":[");
    const char *by_default = g->output_count == 1 ? "output" : NULL;
    for (int i = 0; i < g->output_count; i++) {
        TRY(print_named(output_names ? output_names[i] : by_default, "output", (size_t)i, out));
        text_append(out, "}");
    }
    text_append(out, "],\"hosts\":[");
    for (size_t id = 0; id < hosts->count; id++) {
        TRY(print_named(hosts->by_id[id], "host", id, out));
        text_append(out, "}");
    }
    text_append(out, "]}");
    return text_status(out);
}

status signature_print_plain(const graph *g, const char *const *output_names, text *out) {
    host_names hosts = {0};
    status code = visit_hosts(g, note_name, &hosts);
    if (code == RUSH_OK)
        code = print_lists(g, output_names, &hosts, out);
    memory_free((void *)hosts.by_id);
    return code;
}
