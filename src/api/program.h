/* What the public handles of a program and a profile hold. */
#ifndef RUSH_API_PROGRAM_H
#define RUSH_API_PROGRAM_H

#include "api/arguments.h"
#include "runtime/program.h"

struct rush_program {
    program *program;
    int threads; /* 0 for the default at the time of each run */
};

struct rush_profile {
    profile profile;
};

/* The rows that rush_profile_print shows, in its order. The result is for profile_free. */
status profile_summarize(const profile *p, profile *result);

#endif
