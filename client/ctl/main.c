/* gpufusectl: finds the subcommand, checks its usage, and runs it. */
#include "client/ctl/command.h"

#include <sys/resource.h>

#define IMPATIENCE_MS 10000

static const struct subcommand *const commands[] = {&command_submit,
                                                    &command_explain,
                                                    &command_bench,
                                                    &command_tune,
                                                    &command_import,
                                                    &command_publish,
                                                    &command_unpublish,
                                                    &command_status,
                                                    &command_top,
                                                    &command_trace,
                                                    &command_devices,
                                                    &command_doctor,
                                                    &command_cache_ls,
                                                    &command_cache_show,
                                                    &command_cache_verify,
                                                    &command_cache_prune,
                                                    &command_cache_export,
                                                    &command_cache_import,
                                                    NULL};

static void print_overview(FILE *file, const char *prefix) {
    fputs("usage: gpufusectl COMMAND [OPTION]...\n\n"
          "Runs operator graphs on a gpufused daemon, and looks after the daemon.\n\n"
          "commands:\n",
          file);
    for (const struct subcommand *const *each = commands; *each; each++)
        if (strncmp((*each)->name, prefix, strlen(prefix)) == 0)
            fprintf(file, "  %-14s %s\n", (*each)->name, (*each)->summary);
    fputs("\nA WORKLOAD is a .json, .msgpack or .onnx file, or @NAME for a published one.\n"
          "`gpufusectl COMMAND --help` has each command's options.\n\n"
          "example:\n  gpufusectl submit --private model.onnx -i x=x.npy -o results\n",
          file);
}

static void print_help(const struct subcommand *command) {
    printf("usage: gpufusectl %s%s%s [OPTION]...\n\n%s\n\noptions:\n", command->name,
           command->operands ? " " : "", command->operands ? command->operands : "",
           command->details);
    options_print_help(command->options | TAKES(HELP));
    printf("\nexample:\n  gpufusectl %s\n", command->example);
}

static int count_words(const char *text) {
    int count = text != NULL;
    for (; text && *text; text++)
        count += *text == ' ';
    return count;
}

static const struct subcommand *find_command(const char *name) {
    const struct subcommand *const *each = commands;
    while (*each && strcmp((*each)->name, name) != 0)
        each++;
    return *each;
}

static void dispatch(struct session *session, char **words, int count) {
    bool help = session_option(session, OPTION_HELP);
    if (count > 0 && strcmp(words[0], "help") == 0)
        help = true, words++, count--;
    bool cache = count > 0 && strcmp(words[0], "cache") == 0;
    if (count == cache) {
        print_overview(help ? stdout : stderr, cache ? "cache" : "");
        session_exit(session, help ? 0 : 2);
    }
    const char *name = cache ? session_format(session, "cache %s", words[1]) : words[0];
    const struct subcommand *command = find_command(name);
    if (!command)
        usage_fail("unknown command `%s`", name);
    if (help) {
        print_help(command);
        return;
    }
    options_check(&session->options, name, command->options);
    if (count - 1 - cache != count_words(command->operands))
        usage_fail("`%s` takes %s", name, command->operands ? command->operands : "only options");
    if (command->is_impatient && !session_option(session, OPTION_PRIVATE))
        session->timeout_ms = IMPATIENCE_MS;
    command->run(session, words + 1 + cache);
}

/* Each shared tensor holds a descriptor, and a workload may have thousands of inputs. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE,
                  &(struct rlimit){.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max});
}

int main(int count, char **arguments) {
    struct session session = {0};
    options_parse(&session.options, count, arguments);
    if (!msgpack_zone_init(&session.zone, MSGPACK_ZONE_CHUNK_SIZE))
        return 1;
    raise_descriptor_limit();
    if (session_option(&session, OPTION_VERSION))
        printf("gpufusectl %s\n", gpufuse_version());
    else
        dispatch(&session, session.options.operands, session.options.operand_count);
    session_exit(&session, 0);
}
