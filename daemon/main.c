/* gpufused: its options, and where its files are. The rest is daemon/server. */
#include "daemon/base/folders.h"
#include "daemon/base/log.h"
#include "daemon/runtime/build/compile_helper.h"
#include "daemon/runtime/device/catalogue.h"
#include "daemon/runtime/tune/matrix_self_test.h"
#include "daemon/server/server.h"
#include "daemon/server/setup/background.h"
#include "daemon/server/setup/configuration.h"
#include "daemon/server/setup/listener.h"
#include "proto/address.h"
#include "proto/error.h"

#include <getopt.h>
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <uv.h>

#define EXIT_USAGE 2
#define CARRY_ON (-1)

static const char usage[] =
    "usage: gpufused [OPTION]...\n"
    "Fuses, compiles, tunes and runs operator graphs on one OpenCL device, for many programs.\n"
    "\n"
    "  --socket PATH      listen here, and not in the user's runtime directory\n"
    "  --instance NAME    the name of the usual socket and cache (default: default)\n"
    "  --cache FILE       the SQLite file of kernels and tunings\n"
    "  --config FILE      limits and published workloads; read again on SIGHUP\n"
    "  --device SELECTOR  gpu, cpu, an index, a UUID or part of a name\n"
    "  --tune LEVEL       off, rapid, normal or exhaustive: how hot shapes are tuned\n"
    "  --target NAME      write kernels as for another architecture, such as portable\n"
    "  --matrix STEP      use no matrix step above portable, mma or wgmma\n"
    "  --background       return once a daemon answers at the socket, starting one if none does\n"
    "  --leave-after N    exit after N seconds without a client\n"
    "  --quiet            log only warnings and errors\n"
    "  --list-devices     print the devices as JSON, and exit\n"
    "  --version, --help\n"
    "\n"
    "example: gpufused --device gpu --tune rapid\n";

struct arguments {
    const char *socket, *instance;
    bool assists; /* another daemon has started this process to compile for it */
    bool in_background;
    struct server_options server;
    char cache_path[PATH_MAX], configuration_path[PATH_MAX];
};

static int refuse_usage(const char *complaint, const char *word) {
    log_write(LOG_ERR, "%s \"%s\"; see gpufused --help", complaint, word);
    return EXIT_USAGE;
}

static bool seconds_parse(const char *text, int *seconds) {
    char *end;
    long value = strtol(text, &end, 10);
    *seconds = (int)value;
    return *text && !*end && value >= 0 && value <= INT_MAX;
}

/* An exit status, or CARRY_ON. */
static int arguments_parse(struct arguments *arguments, int count, char **words) {
    static const struct option options[] = {
        {"socket", required_argument, NULL, 0},
        {"instance", required_argument, NULL, 0},
        {"cache", required_argument, NULL, 0},
        {"config", required_argument, NULL, 0},
        {"device", required_argument, NULL, 0},
        {"tune", required_argument, NULL, 0},
        {"target", required_argument, NULL, 0},
        {"matrix", required_argument, NULL, 0},
        {"list-devices", no_argument, NULL, 'l'},
        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {"quiet", no_argument, NULL, 'q'},
        {"assist", no_argument, NULL, 'a'},
        {"background", no_argument, NULL, 'b'},
        {"leave-after", required_argument, NULL, 'e'},
        {0},
    };
    struct server_options *server = &arguments->server;
    const char *matrix = matrix_step_name(MATRIX_WGMMA);
    const char **values[] = {&arguments->socket,          &arguments->instance,
                             &server->runtime.cache_path, &server->configuration_path,
                             &server->runtime.device,     &server->tune,
                             &server->runtime.target,     &matrix};
    for (int found, index; (found = getopt_long(count, words, "h", options, &index)) != -1;) {
        if (found == 'l')
            return catalogue_print(stdout) ? EXIT_SUCCESS : EXIT_FAILURE;
        if (found == 'v' || found == 'h')
            return fputs(found == 'h' ? usage : "gpufused " GPUFUSE_VERSION "\n", stdout) == EOF;
        if (found == 'q' || found == 'a') {
            setlogmask(LOG_UPTO(found == 'q' ? LOG_WARNING : LOG_ERR));
            arguments->assists |= found == 'a';
            continue;
        }
        if (found == 'b') {
            arguments->in_background = true;
            continue;
        }
        if (found == 'e') {
            if (!seconds_parse(optarg, &server->leave_after))
                return refuse_usage("--leave-after takes a whole number of seconds, not", optarg);
            continue;
        }
        if (found != 0)
            return EXIT_USAGE;
        if (!*optarg)
            return refuse_usage("an empty value for the option", options[index].name);
        *values[index] = optarg;
    }
    enum tune_mode mode;
    if (server->tune && !tune_mode_parse(server->tune, &mode))
        return refuse_usage("--tune takes off, rapid, normal or exhaustive, not", server->tune);
    if (!matrix_step_parse(matrix, &server->runtime.matrix))
        return refuse_usage("--matrix takes portable, mma or wgmma, not", matrix);
    return optind < count ? refuse_usage("unexpected argument", words[optind]) : CARRY_ON;
}

/* `name` in our folder of the XDG base directory `variable`, which defaults to ~/`usual`. */
static bool user_path(char path[PATH_MAX], const char *variable, const char *usual,
                      const char *name) {
    const char *base = getenv(variable);
    char home[PATH_MAX];
    size_t size = sizeof home;
    if (base && *base == '/')
        return snprintf(path, PATH_MAX, "%s/gpufuse/%s", base, name) < PATH_MAX;
    return uv_os_homedir(home, &size) == 0 &&
           snprintf(path, PATH_MAX, "%s/%s/gpufuse/%s", home, usual, name) < PATH_MAX;
}

static const char *find_configuration(char path[PATH_MAX]) {
    static const char system_path[] = "/etc/gpufuse/gpufused.conf";
    if (user_path(path, "XDG_CONFIG_HOME", ".config", "gpufused.conf") && access(path, F_OK) == 0)
        return path;
    return access(system_path, F_OK) == 0 ? system_path : NULL;
}

static bool find_cache(char path[PATH_MAX], const char *instance, struct gpufuse_error *error) {
    const char *service = getenv("CACHE_DIRECTORY"); /* systemd's list, with colons */
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%s.db", instance);
    if (service && *service)
        snprintf(path, PATH_MAX, "%.*s/%s", (int)strcspn(service, ":"), service, name);
    else if (!user_path(path, "XDG_CACHE_HOME", ".cache", name))
        return error_set(error, GPUFUSE_ERROR_SYSTEM, "there is no home directory: give --cache");
    return true;
}

static bool arguments_complete(struct arguments *arguments, struct gpufuse_error *error) {
    struct server_options *server = &arguments->server;
    struct addresses addresses;
    const char *instance = address_instance(arguments->instance, error);
    if (!instance || !address_resolve(arguments->socket, instance, &addresses, error))
        return false;
    server->address = addresses.list[0];
    if (!server->configuration_path)
        server->configuration_path = find_configuration(arguments->configuration_path);
    if (!server->runtime.cache_path) {
        if (!find_cache(arguments->cache_path, instance, error))
            return false;
        server->runtime.cache_path = arguments->cache_path;
    }
    make_parent_folders(server->runtime.cache_path, NULL); /* the cache warns for itself */
    return true;
}

static bool arguments_enter_background(const struct server_options *server,
                                       struct gpufuse_error *error) {
    const char *paths[] = {server->address.sun_path, server->runtime.cache_path,
                           server->configuration_path};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        if (paths[i] && *paths[i] != '/')
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "--background leaves this folder, so \"%s\" must be an absolute path",
                             paths[i]);
    return background_enter(&server->address, error);
}

static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* Once a large block has been freed, glibc takes those of its size from each thread's heap, and
 * the heaps seldom shrink. Weights that come and go would then hold many times their bytes. */
static void keep_large_blocks_out_of_heaps(void) {
#ifdef M_MMAP_THRESHOLD
    mallopt(M_MMAP_THRESHOLD, 2 << 20); /* above the blocks of the compiler's arenas */
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
#endif
}

static bool run(struct arguments *arguments, struct gpufuse_error *error) {
    if (arguments->assists)
        return compile_helper_serve(arguments->server.runtime.device,
                                    arguments->server.runtime.target, error);
    raise_descriptor_limit();
    keep_large_blocks_out_of_heaps();
    return arguments_complete(arguments, error) &&
           (!arguments->in_background || arguments_enter_background(&arguments->server, error)) &&
           server_run(&arguments->server, error);
}

int main(int count, char **words) {
    struct arguments arguments = {0};
    struct gpufuse_error error = {.code = GPUFUSE_ERROR_SYSTEM,
                                  .message = "libsodium cannot start"};
    int status = arguments_parse(&arguments, count, words);
    if (status != CARRY_ON)
        return status;
    if (sodium_init() >= 0 && run(&arguments, &error))
        return EXIT_SUCCESS;
    log_write(LOG_ERR, "%s", error.message);
    return EXIT_FAILURE;
}
