/* gpufusectl cache. The daemon does the work, since the file is its own; bundles go to it and come
 * from it in a memfd, so it never opens a path of the user's. */
#include "client/ctl/command.h"
#include "client/ctl/text.h"
#include "client/import/files.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void list(struct session *session, char *const *operands) {
    static const struct column columns[] = {{"KEY", "key", CELL_KEY},
                                            {"SIZE", "bytes", CELL_BYTES},
                                            {"BUILD", "build_ms", CELL_MILLISECONDS},
                                            {"HITS", "hits", CELL_INTEGER},
                                            {"LAST USED", "last_used", CELL_DATE},
                                            {"NAME", "name", CELL_TEXT},
                                            {0}};
    (void)operands;
    const json_t *reply = session_request(session, "cache_list", NULL, NULL);
    if (session_print_json(session, reply))
        return;
    const json_t *kernels = json_object_get(reply, "kernels");
    double bytes = 0;
    for (size_t i = 0; i < json_array_size(kernels); i++)
        bytes += field_number(json_array_get(kernels, i), "bytes");
    if (json_array_size(kernels) > 0)
        text_print_table(kernels, columns);
    printf("%s, %s, in %s\n", phrase_count((double)json_array_size(kernels), "kernel").text,
           phrase_bytes(bytes).text, field_text(reply, "path"));
}

static void show(struct session *session, char *const *operands) {
    static const struct column columns[] = {{"TUNED", "created", CELL_DATE},
                                            {"LEVEL", "level", CELL_TEXT},
                                            {"MOVES", "bytes_moved", CELL_BYTES},
                                            {"BEFORE", "before_us", CELL_MICROSECONDS},
                                            {"AFTER", "after_us", CELL_MICROSECONDS},
                                            {"SCHEDULE", "schedule", CELL_TEXT},
                                            {0}};
    const json_t *reply =
        session_request(session, "cache_show", json_pack("{ss}", "key", operands[0]), NULL);
    if (session_print_json(session, reply))
        return;
    json_t *kernel = json_object_get(reply, "kernel");
    const json_t *tunings = json_object_get(reply, "tunings");
    const char *source = session_format(session, "%s", field_text(kernel, "source"));
    json_object_del(kernel, "source");
    text_print_fields(kernel);
    if (json_array_size(tunings) > 0) {
        putchar('\n');
        text_print_table(tunings, columns);
    }
    printf("\n%s", source);
}

static void verify(struct session *session, char *const *operands) {
    (void)operands;
    const json_t *reply = session_request(session, "cache_verify", NULL, NULL);
    const json_t *damaged = json_object_get(reply, "damaged");
    if (!session_print_json(session, reply)) {
        for (size_t i = 0; i < json_array_size(damaged); i++)
            printf("damaged: %s\n", json_string_value(json_array_get(damaged, i)));
        printf("%s checked\n", phrase_count(field_number(reply, "checked"), "kernel").text);
    }
    if (json_array_size(damaged) > 0)
        session_fail(session, "found %s, to be compiled again when next needed",
                     phrase_count((double)json_array_size(damaged), "damaged kernel").text);
}

static void prune(struct session *session, char *const *operands) {
    (void)operands;
    const char *size = session_option(session, OPTION_MAX_SIZE);
    double days = options_real(&session->options, OPTION_UNUSED_DAYS, -1);
    if (!size && days < 0)
        usage_fail("`cache prune` needs --max-size or --unused-days; --max-size 0 empties it");
    json_t *bytes = size ? json_integer(options_size(OPTION_MAX_SIZE, size)) : NULL;
    json_t *seconds = days < 0 ? NULL : json_integer((json_int_t)(days * 86400));
    const json_t *reply =
        session_request(session, "cache_prune",
                        json_pack("{so* so*}", "max_bytes", bytes, "unused_s", seconds), NULL);
    if (!session_print_json(session, reply))
        printf("removed %s, %s\n", phrase_count(field_number(reply, "removed"), "kernel").text,
               phrase_bytes(field_number(reply, "freed_bytes")).text);
}

static void close_bundle(void *bundle) {
    fclose(bundle);
}

static FILE *create_bundle(struct session *session) {
    int memfd = memfd_create("gpufuse-bundle", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    FILE *bundle = memfd < 0 ? NULL : fdopen(memfd, "r+");
    if (!bundle)
        session_fail(session, "cannot make shared memory: %s", strerror(errno));
    return session_own(session, close_bundle, bundle);
}

static const json_t *send_bundle(struct session *session, const char *type, FILE *bundle) {
    int memfd = fileno(bundle);
    return session_request(session, type, NULL,
                           &(struct gpufuse_request_options){.descriptor = &memfd});
}

static void print_counts(struct session *session, const char *verb, const json_t *reply) {
    if (!session_print_json(session, reply))
        printf("%s %s and %s\n", verb, phrase_count(field_number(reply, "kernels"), "kernel").text,
               phrase_count(field_number(reply, "tunings"), "tuning").text);
}

static void export_bundle(struct session *session, char *const *operands) {
    FILE *bundle = create_bundle(session);
    const json_t *reply = send_bundle(session, "cache_export", bundle);
    FILE *file = stream_create(operands[0], &session->error);
    char block[1 << 16];
    rewind(bundle);
    for (size_t size; file && (size = fread(block, 1, sizeof block, bundle)) > 0;)
        fwrite(block, 1, size, file);
    if (!file || !stream_finish(file, &session->error))
        session_fail(session, "%s: %s", operands[0], session->error.message);
    print_counts(session, "exported", reply);
}

static void import_bundle(struct session *session, char *const *operands) {
    struct bytes file;
    if (!bytes_read(&session->zone, operands[0], &file, &session->error))
        session_fail(session, "%s: %s", operands[0], session->error.message);
    FILE *bundle = create_bundle(session);
    if (fwrite(file.data, 1, file.size, bundle) != file.size || fflush(bundle) != 0 ||
        fcntl(fileno(bundle), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0)
        session_fail(session, "cannot copy %s to shared memory: %s", operands[0], strerror(errno));
    print_counts(session, "imported", send_bundle(session, "cache_import", bundle));
}

const struct subcommand command_cache_ls = {
    .name = "cache ls",
    .summary = "list the compiled kernels",
    .details = "Lists the kernels in the daemon's cache, the most recently used first.",
    .example = "cache ls",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = list,
};

const struct subcommand command_cache_show = {
    .name = "cache show",
    .operands = "KEY",
    .summary = "show a kernel's source and tunings",
    .details = "Shows one kernel. KEY is from `cache ls`; any start that is unique will do.",
    .example = "cache show 3fa9c1",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = show,
};

const struct subcommand command_cache_verify = {
    .name = "cache verify",
    .summary = "check the cache for damage",
    .details = "Checks the file and each kernel's checksum, and exits with 1 if any is damaged.",
    .example = "cache verify",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = verify,
};

const struct subcommand command_cache_prune = {
    .name = "cache prune",
    .summary = "remove old kernels",
    .details =
        "Removes the kernels that have gone unused, and then the least recently used until the\n"
        "rest fit. For the daemon's own user and root.",
    .example = "cache prune --unused-days 30 --max-size 500M",
    .options = TAKES(MAX_SIZE) | TAKES(UNUSED_DAYS) | TAKES(JSON) | TAKES_DAEMON,
    .run = prune,
};

const struct subcommand command_cache_export = {
    .name = "cache export",
    .operands = "FILE",
    .summary = "save kernels and tunings for other machines",
    .details = "Saves the kernels and tunings of the daemon's device and driver as a bundle.",
    .example = "cache export tuned.bundle",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = export_bundle,
};

const struct subcommand command_cache_import = {
    .name = "cache import",
    .operands = "FILE",
    .summary = "add a bundle to the cache",
    .details = "Adds a bundle from the same device and driver. It holds code that the daemon will\n"
               "run, so this is for the daemon's own user and root.",
    .example = "cache import tuned.bundle",
    .options = TAKES(JSON) | TAKES_DAEMON,
    .run = import_bundle,
};
