/* Plans uniform and normal draws. */
#include "cpu/element.h"
#include "cpu/kernels.h"
#include "cpu/planners.h"

enum { BLOCK_DOUBLES = RANDOM_BLOCK_WORDS / 2 };

typedef struct random_params {
    opcode op;
    view seed, out;
    uint64_t stream;
    int64_t count, block_length;
    sharing blocks;
} random_params;

static double uniform_double(const uint32_t *words) {
    return (double)(((uint64_t)words[0] << 32 | words[1]) >> 11) * 0x1p-53;
}

static void random_doubles(opcode op, const uint32_t *words, double *draws) {
    for (int64_t i = 0; i < BLOCK_DOUBLES; i++)
        draws[i] = uniform_double(words + 2 * i);
    for (int i = 0; op == OP_NORMAL && i < BLOCK_DOUBLES; i += 2) {
        double radius = sqrt(-2 * log(1 - draws[i]));
        double angle = 2 * M_PI * draws[i + 1];
        draws[i] = radius * cos(angle);
        draws[i + 1] = radius * sin(angle);
    }
}

static void random_task(const void *params, int64_t task, const worker *w) {
    const random_params *job = params;
    dtype t = job->out.layout.dtype;
    uint64_t seed = *(const uint64_t *)view_data(w, &job->seed);
    item_range range = share_of(job->blocks, task);
    for (int64_t block = range.first; block < range.end; block++) {
        uint32_t words[RANDOM_BLOCK_WORDS];
        union {
            float floats[RANDOM_BLOCK_WORDS];
            double doubles[BLOCK_DOUBLES];
        } draws;
        w->kernels->random_words(seed, job->stream, (uint64_t)block, words);
        if (t == RUSH_F32)
            w->kernels->random_floats(job->op, words, draws.floats);
        else
            random_doubles(job->op, words, draws.doubles);
        int64_t first = block * job->block_length;
        int64_t count = smaller_of(job->block_length, job->count - first);
        memcpy(view_element(w, &job->out, first), &draws, (size_t)count * dtype_size(t));
    }
}

void plan_random(planning *p) {
    const step *s = p->step;
    dtype t = s->result.layout.dtype;
    random_params job = {
        .op = s->node->is.op,
        .seed = s->operands[0],
        .out = plan_result(p, t, NULL),
        .stream = (uint64_t)s->attrs[0],
        .count = layout_count(&s->result.layout),
        .block_length = t == RUSH_F32 ? RANDOM_BLOCK_WORDS : BLOCK_DOUBLES,
    };
    job.blocks =
        plan_sharing(p, piece_count(job.count, job.block_length), 4.0 * RANDOM_BLOCK_WORDS);
    plan_phase(p, random_task, &job, sizeof job, job.blocks.tasks, 0);
    plan_finish(p, &job.out);
}
