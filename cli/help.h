/* The text of --help. */
#ifndef RUSH_CLI_HELP_H
#define RUSH_CLI_HELP_H

#include "options.h"

/* Of one command, or with NULL of the whole program. */
void help_print(const command *c, text *out);

#endif
