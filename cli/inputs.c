/* Reads the files that --input names, and gives their tensors to the engine's inputs by name. */
#include "inputs.h"

#include "engine/safetensors.h"
#include "npy.h"
#include "report.h"
#include "system.h"

#include <string.h>
#include <unistd.h>

/* Stands for an input that was not named, or does not exist. */
#define NO_INPUT SIZE_MAX

static size_t find_input(const inputs *all, const char *name, size_t length) {
    for (size_t i = 0; i < all->count; i++) {
        const char *own = all->items[i].spec.name;
        if (strlen(own) == length && memcmp(own, name, length) == 0)
            return i;
    }
    return NO_INPUT;
}

/* Names and paths may both hold "=", so the word is cut only where an input's name ends. */
static size_t named_input(const inputs *all, const char *word, const char **path) {
    for (const char *cut = strchr(word, '='); cut; cut = strchr(cut + 1, '=')) {
        size_t index = find_input(all, word, (size_t)(cut - word));
        if (index != NO_INPUT) {
            *path = cut + 1;
            return index;
        }
    }
    *path = word;
    return NO_INPUT;
}

const char *inputs_path_in(const inputs *all, const char *word) {
    const char *path = NULL;
    named_input(all, word, &path);
    return path;
}

/* Ends the message that has just been set with a list of the inputs, or of the missing ones. */
static outcome list_inputs(const inputs *all, bool only_missing) {
    text names = {0};
    for (size_t i = 0; i < all->count; i++) {
        if (!only_missing || !all->items[i].value.data)
            text_append(&names, "%s'%s'", names.length ? ", " : "", all->items[i].spec.name);
    }
    fail(RUSH_INVALID, "%s %s", rush_last_error(), names.length ? text_chars(&names) : "none");
    text_free(&names);
    return BAD_INPUT;
}

static outcome refuse_unknown(const inputs *all, const char *where, const char *name,
                              size_t length) {
    fail(RUSH_INVALID, "%s: the engine has no input '%.*s'; it takes", where, (int)length, name);
    return list_inputs(all, false);
}

void inputs_set(inputs *all, size_t index, const tensor *value) {
    tensor *kept = &all->items[index].value;
    *kept = *value;
    const layout *l = &kept->layout;
    all->views[index] = (rush_tensor){kept->data, l->dtype, l->rank, l->shape, l->strides};
}

/* Sizes that are symbolic are left to the engine, which knows their ranges and relations. */
static bool fits(const rush_spec *spec, const rush_tensor *t) {
    bool same = spec->dtype == t->dtype && spec->rank == t->rank;
    for (int axis = 0; same && axis < t->rank; axis++)
        same = spec->shape[axis] < 0 || spec->shape[axis] == t->shape[axis];
    return same;
}

static outcome check_type(const rush_engine *e, const input *in, const rush_tensor *t) {
    if (fits(&in->spec, t))
        return DONE;
    text types = {0};
    rush_spec actual = spec_of(NULL, t);
    show_type(&types, NULL, &actual);
    text_append(&types, ", but the engine takes ");
    show_type(&types, rush_engine_graph(e), &in->spec);
    fail(RUSH_INVALID, "%s: the input '%s' is %s", in->path, in->spec.name, text_chars(&types));
    text_free(&types);
    return BAD_INPUT;
}

static outcome claim(input *in, const char *path) {
    if (in->path)
        return REFUSE(BAD_INPUT, "the input '%s' is given twice, in %s and in %s", in->spec.name,
                      in->path, path);
    in->path = path;
    return DONE;
}

static outcome take_array(inputs *all, size_t index, const char *path, const contents *bytes) {
    if (index == NO_INPUT && all->count != 1) {
        fail(RUSH_INVALID,
             "%s: a .npy file holds no name, so give it as NAME=FILE; the engine takes", path);
        return list_inputs(all, false);
    }
    index = index == NO_INPUT ? 0 : index;
    ATTEMPT(claim(&all->items[index], path));
    tensor value = {0};
    ATTEMPT(blame(fail_in(path, npy_read(bytes->bytes, bytes->size, &value)), BAD_INPUT));
    inputs_set(all, index, &value);
    return DONE;
}

typedef struct tensor_file {
    const char *path;
    source source;
    safetensors header;
} tensor_file;

static outcome take_stored(inputs *all, size_t index, const tensor_file *file,
                           const stored_tensor *stored) {
    ATTEMPT(claim(&all->items[index], file->path));
    tensor value = {0};
    status read = safetensors_read(&file->header, &file->source, stored, &value);
    ATTEMPT(blame(fail_in(file->path, read), BAD_INPUT));
    /* Other programs take any byte but 0 as true, and kernels expect 1. */
    unsigned char *bytes = value.data;
    for (size_t i = 0; value.layout.dtype == RUSH_BOOL && i < stored->size; i++)
        bytes[i] = bytes[i] != 0;
    inputs_set(all, index, &value);
    return DONE;
}

static outcome take_one_stored(inputs *all, size_t index, const tensor_file *file) {
    const safetensors *header = &file->header;
    const char *name = all->items[index].spec.name;
    const stored_tensor *stored =
        header->tensor_count == 1 ? header->tensors : safetensors_find(header, name);
    if (!stored)
        return REFUSE(BAD_INPUT, "%s: none of its %zu tensors is named '%s'", file->path,
                      header->tensor_count, name);
    return take_stored(all, index, file, stored);
}

static outcome take_all_stored(inputs *all, const tensor_file *file) {
    for (size_t i = 0; i < file->header.tensor_count; i++) {
        const stored_tensor *stored = &file->header.tensors[i];
        size_t index = find_input(all, stored->name, strlen(stored->name));
        if (index == NO_INPUT)
            return refuse_unknown(all, file->path, stored->name, strlen(stored->name));
        ATTEMPT(take_stored(all, index, file, stored));
    }
    return DONE;
}

static outcome take_tensors(inputs *all, size_t index, const char *path, const contents *bytes) {
    tensor_file file = {.path = path, .source = source_of_memory(bytes->bytes, bytes->size)};
    outcome code = blame(fail_in(path, safetensors_open(&file.source, &file.header)), BAD_INPUT);
    if (code == BAD_INPUT)
        fail(RUSH_INVALID, "%s; --input takes safetensors and .npy files", rush_last_error());
    if (code == DONE)
        code = index == NO_INPUT ? take_all_stored(all, &file) : take_one_stored(all, index, &file);
    safetensors_close(&file.header);
    return code;
}

static outcome take_file(inputs *all, const char *word) {
    const char *path = NULL;
    size_t index = named_input(all, word, &path), name_length = strcspn(word, "=/");
    if (index == NO_INPUT && word[name_length] == '=' && access(word, F_OK) != 0)
        return refuse_unknown(all, word, word, name_length);
    contents bytes = {0};
    outcome code = read_whole(path, &bytes);
    if (is_standard_stream(path))
        path = "standard input";
    if (code == DONE && npy_has_magic(bytes.bytes, bytes.size))
        code = take_array(all, index, path, &bytes);
    else if (code == DONE)
        code = take_tensors(all, index, path, &bytes);
    memory_free(bytes.bytes);
    return code;
}

outcome inputs_read(const request *asked, const rush_engine *e, inputs *result) {
    size_t count = rush_engine_input_count(e);
    result->items = memory_new(count, sizeof *result->items);
    result->views = memory_new(count, sizeof *result->views);
    if (!result->items || !result->views)
        return OUT_OF_MEMORY;
    result->count = count;
    for (size_t i = 0; i < count; i++)
        ATTEMPT(blame(rush_engine_input_spec(e, i, &result->items[i].spec), BAD_ENGINE));

    const option_values *files = &asked->options[OPTION_INPUT];
    for (size_t i = 0; i < files->count; i++)
        ATTEMPT(take_file(result, files->words[i]));
    for (size_t i = 0; i < count; i++) {
        if (result->items[i].value.data)
            ATTEMPT(check_type(e, &result->items[i], &result->views[i]));
    }
    return DONE;
}

void inputs_free(inputs *all) {
    for (size_t i = 0; i < all->count; i++)
        data_free(all->items[i].value.data);
    memory_free(all->items);
    memory_free(all->views);
}

outcome inputs_require_all(const inputs *all) {
    for (size_t i = 0; i < all->count; i++) {
        if (!all->items[i].value.data) {
            fail(RUSH_INVALID, "no --input gives");
            return list_inputs(all, true);
        }
    }
    return DONE;
}

outcome inputs_run(const inputs *all, const rush_engine *e, const rush_engine_run_options *options,
                   rush_outputs **result) {
    status code = rush_engine_run(e, all->views, all->count, options, result);
    if (code == RUSH_INVALID || code == RUSH_GUARD_FAILED)
        return BAD_INPUT;
    return blame(code, code == RUSH_UNSUPPORTED ? UNSUPPORTED : RUN_FAILED);
}
