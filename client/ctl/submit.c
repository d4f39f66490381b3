/* gpufusectl submit: one job, from files to files. */
#include "client/ctl/command.h"
#include "client/ctl/npz.h"
#include "client/ctl/text.h"
#include "client/ctl/workload.h"
#include "client/import/document.h"
#include "proto/dtype.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

enum { SHOWN_VALUES = 8 };

static void make_directories(struct session *session, const char *directory) {
    char *path = session_format(session, "%s/", directory);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(path, 0777) < 0 && errno != EEXIST)
            session_fail(session, "cannot make the folder %s: %s", path, strerror(errno));
    }
}

/* A name that is one part of a path, whatever it holds, and that no other name gives. */
static const char *percent_encode(struct session *session, const char *name) {
    char *encoded = session_allocate(session, strlen(name) + 1, 3), *end = encoded;
    for (const char *at = name; *at; at++) {
        bool inner_dot = *at == '.' && at > name && at[1];
        bool plain = isalnum((unsigned char)*at) || *at == '_' || *at == '-' || inner_dot;
        end += sprintf(end, plain ? "%c" : "%%%02X", (unsigned char)*at);
    }
    return encoded;
}

static size_t shown_count(const struct gpufuse_shape *shape, bool *more) {
    uint64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= (uint64_t)shape->dims[axis];
    *more = count > SHOWN_VALUES;
    return *more ? SHOWN_VALUES : count;
}

static void print_output(const char *name, const struct gpufuse_tensor *tensor) {
    enum gpufuse_dtype dtype = gpufuse_tensor_dtype(tensor);
    const struct gpufuse_shape *shape = gpufuse_tensor_shape(tensor);
    bool more;
    size_t count = shown_count(shape, &more);
    text_write(stdout, name);
    printf(": %s", phrase_tensor(dtype, shape, NULL).text);
    for (size_t i = 0; i < count; i++) {
        union element value = element_load(dtype, gpufuse_tensor_data(tensor), i);
        fputs(i ? " " : " = ", stdout);
        if (dtype_is_float(dtype))
            printf("%g", value.real);
        else if (dtype == GPUFUSE_BOOL)
            fputs(value.integer ? "true" : "false", stdout);
        else if (dtype == GPUFUSE_U64)
            printf("%" PRIu64, (uint64_t)value.integer);
        else
            printf("%" PRId64, value.integer);
    }
    puts(more ? " ..." : "");
}

static json_t *describe_output(const char *name, const struct gpufuse_tensor *tensor) {
    enum gpufuse_dtype dtype = gpufuse_tensor_dtype(tensor);
    const struct gpufuse_shape *shape = gpufuse_tensor_shape(tensor);
    bool more;
    size_t count = shown_count(shape, &more);
    return json_pack("{ss ss so so?}", "name", name, "dtype", dtype_name(dtype), "shape",
                     document_from_integers(shape->dims, shape->rank), "first_values",
                     document_from_elements(dtype, gpufuse_tensor_data(tensor), count));
}

static void write_file(struct session *session, const char *name,
                       const struct gpufuse_tensor *tensor, const char *path) {
    if (!gpufuse_array_write(path, gpufuse_tensor_dtype(tensor), gpufuse_tensor_shape(tensor),
                             gpufuse_tensor_data(tensor), &session->error))
        session_fail(session, "output \"%s\": %s", name, session->error.message);
}

static bool names_archive(const char *path) {
    struct stat about;
    return path && path_has_suffix(path, ".npz") &&
           !(stat(path, &about) == 0 && S_ISDIR(about.st_mode));
}

static bool output_goes_to(struct session *session, const char *name, const char *path) {
    const char *own = options_find(&session->options, OPTION_OUTPUT, name);
    const char *common = session_option(session, OPTION_DESTINATION);
    return (own && strcmp(own, path) == 0) || (common && strcmp(common, path) == 0);
}

/* Writes the archive at `path`, with all of its outputs, if `first` is the first of them. */
static void write_archive(struct session *session, const struct named_workload *workload,
                          struct gpufuse_tensor *const *outputs, size_t first, const char *path) {
    struct named_array *arrays = session_allocate(session, workload->output_count, sizeof *arrays);
    size_t count = 0;
    for (size_t i = 0; i < workload->output_count; i++) {
        const char *name = gpufuse_workload_output(workload->handle, i)->name;
        if (!output_goes_to(session, name, path))
            continue;
        if (i < first)
            return;
        arrays[count] = (struct named_array){name,
                                             {.dtype = gpufuse_tensor_dtype(outputs[i]),
                                              .shape = *gpufuse_tensor_shape(outputs[i]),
                                              .data = gpufuse_tensor_data(outputs[i])}};
        session_check(session, array_measure(&arrays[count++].array, &session->error));
    }
    npz_write(session, path, arrays, count);
}

static void deliver_output(struct session *session, const struct named_workload *workload,
                           struct gpufuse_tensor *const *outputs, size_t index) {
    const char *name = gpufuse_workload_output(workload->handle, index)->name;
    const struct gpufuse_tensor *tensor = outputs[index];
    const char *directory = session_option(session, OPTION_DESTINATION);
    const char *file = options_find(&session->options, OPTION_OUTPUT, name);
    if (names_archive(directory)) {
        if (index == 0)
            write_archive(session, workload, outputs, index, directory);
    } else if (directory) {
        write_file(session, name, tensor,
                   session_format(session, "%s/%s.npy", directory, percent_encode(session, name)));
    }
    if (names_archive(file))
        write_archive(session, workload, outputs, index, file);
    else if (file)
        write_file(session, name, tensor, file);
    if (!directory && !session_option(session, OPTION_OUTPUT) &&
        !session_option(session, OPTION_JSON))
        print_output(name, tensor);
}

static void submit(struct session *session, char *const *operands) {
    const char *given_seed = session_option(session, OPTION_SEED);
    uint64_t seed = given_seed ? options_unsigned(OPTION_SEED, given_seed) : 0;
    const char *directory = session_option(session, OPTION_DESTINATION);
    if (directory && !*directory)
        usage_fail("-o needs the name of a folder");
    struct named_workload workload = workload_load(session, operands[0], UNBOUND_REFUSED);
    json_t *names = session_own_json(session, json_object());
    for (size_t i = 0; i < workload.output_count; i++)
        json_object_set_new(names, gpufuse_workload_output(workload.handle, i)->name, json_true());
    assignments_check(session, OPTION_OUTPUT, "output", names);
    workload_bind(session, &workload);

    struct gpufuse_tensor **inputs = workload_share_inputs(session, &workload);
    struct gpufuse_job_options settings = {.size = sizeof settings,
                                           .seed = given_seed ? &seed : NULL};
    struct gpufuse_tensor **outputs = workload_run(session, &workload, inputs, &settings);

    if (directory && !names_archive(directory))
        make_directories(session, directory);
    json_t *report = session_own_json(session, json_pack("{s[]}", "outputs"));
    for (size_t i = 0; i < workload.output_count; i++) {
        const char *name = gpufuse_workload_output(workload.handle, i)->name;
        deliver_output(session, &workload, outputs, i);
        json_array_append_new(json_object_get(report, "outputs"),
                              describe_output(name, outputs[i]));
    }
    session_print_json(session, report);
}

const struct subcommand command_submit = {
    .name = "submit",
    .operands = "WORKLOAD",
    .summary = "run a workload on files",
    .details = "Runs the workload once. -o names a folder, in which each output becomes NAME.npy,\n"
               "or one NPZ file for all. -i FILE.npz binds every name that the file has.\n"
               "With neither -o nor --output, prints each output's type, shape and first values.",
    .example = "submit colour_grade.json -i photo=photo.png --output graded=graded.png",
    .options = TAKES_WORKLOAD | TAKES(DESTINATION) | TAKES(OUTPUT) | TAKES(SEED) | TAKES(JSON) |
               TAKES_DAEMON,
    .run = submit,
};
