/* What the public handle of an engine holds. */
#ifndef RUSH_API_ENGINE_H
#define RUSH_API_ENGINE_H

#include "api/arguments.h"
#include "engine/engine.h"

struct rush_engine {
    engine *engine;
    int threads;       /* 0 for the default at the time of each run */
    rush_host *hosts;  /* by id, under the engine's own copies of their names */
    text output_names; /* each with its terminator, for outputs to copy at once */
};

static inline const char *engine_input_name(const rush_engine *e, size_t index) {
    const signature *s = &e->engine->signature;
    return s->inputs[s->arguments[index]].name;
}

static inline const char *engine_output_name(const rush_engine *e, size_t index) {
    const signature *s = &e->engine->signature;
    return s->outputs[s->results[index]].name;
}

/* Appends the names with commas between, ending with a count of the rest if a message could not
 * hold them all. */
void append_names(text *out, const char *const *names, size_t count);

#endif
