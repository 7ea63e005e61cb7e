/* Which core the calling thread runs on. */
#ifndef RUSH_CPU_CORES_H
#define RUSH_CPU_CORES_H

/* Negative if the system does not tell. */
int current_core(void);

/* Moves the calling thread off that core, if it is on it and is allowed as many cores as there are
 * `threads`. The set that it is allowed is afterwards as it was. */
void leave_core(int core, int threads);

#endif
