/* `rushlight check`: whether an engine file is sound. Loading it does the checking. */
#include "options.h"
#include "report.h"

static outcome report_sound(const request *asked, const rush_engine *e, text *out) {
    if (is_given(asked, OPTION_JSON)) {
        put_word(out, "ok", "true");
        put_hosts(out, e);
        return DONE;
    }
    show_string(out, asked->engine);
    text_append(out, ": ok%s\n",
                rush_engine_host_count(e) > 0 ? ", but it leaves operators to PyTorch" : "");
    return DONE;
}

const command check_command = {
    .name = "check",
    .summary = "verify the whole file against its checksums",
    .details = "Verifies an engine's header, graph and signature, and every weight against its\n"
               "checksum. Runs nothing.",
    .example = "rushlight check model.rush && cp model.rush /srv/models/",
    .load_flags = RUSH_LOAD_CHECK_ONLY,
    .act = report_sound,
};
