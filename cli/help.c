/* Writes --help from the tables of commands, options and exit codes. */
#include "help.h"

#include <string.h>

enum { OPTION_WIDTH = 20 };

static void print_options(const command *c, text *out) {
    text_append(out, "\nOptions:\n");
    for (option_id id = c ? 0 : OPTION_THREADS; id < OPTION_COUNT; id++) {
        const option_info *info = &option_table[id];
        if (command_takes(c, id))
            text_append(out, "  %s %-*s %s\n", info->name, OPTION_WIDTH - (int)strlen(info->name),
                        info->value ? info->value : "", info->help);
    }
}

static void print_overview(text *out) {
    text_append(out, "Usage: rushlight COMMAND ENGINE [OPTION]...\n\n"
                     "Inspects and runs engine files. `python -m rushlight build` makes one.\n\n"
                     "Commands:\n");
    for (const command *const *c = command_table; *c; c++)
        text_append(out, "  %-6s %s\n", (*c)->name, (*c)->summary);
    print_options(NULL, out);
    text_append(out, "\nExit codes:\n");
    for (int code = 0; code < OUTCOME_COUNT; code++)
        text_append(out, "  %d  %s\n", code, outcome_table[code].meaning);
    text_append(out, "\n`rushlight COMMAND --help` lists a command's own options.\n");
}

void help_print(const command *c, text *out) {
    if (!c) {
        print_overview(out);
        return;
    }
    text_append(out, "Usage: rushlight %s ENGINE [OPTION]...\n\n%s\n", c->name, c->details);
    print_options(c, out);
    text_append(out, "\nExample:\n  %s\n", c->example);
}
