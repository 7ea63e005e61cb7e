/* What each exit code is called and what it means. */
#include "failure.h"

const outcome_info outcome_table[OUTCOME_COUNT] = {
    [DONE] = {"done", "success"},
    [RUN_FAILED] = {"run", "the run failed, as on an index that is out of range"},
    [BAD_USAGE] = {"usage", "the command line is wrong"},
    [BAD_ENGINE] = {"engine", "the engine file is truncated, altered, too new or of another kind"},
    [BAD_INPUT] = {"input", "an input is missing, malformed or not one that the engine takes"},
    [IO_FAILED] = {"io", "a file could not be read or written"},
    [UNSUPPORTED] = {"unsupported", "the engine needs something that this program lacks"},
    [OUT_OF_MEMORY] = {"memory", "memory ran out"},
};
