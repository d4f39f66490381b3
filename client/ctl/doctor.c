/* gpufusectl doctor: follows a job's way backwards, from the drivers through the devices and the
 * daemon to its cache. Each finding is a sentence, and a fault comes with its remedy. */
#include "client/ctl/command.h"
#include "client/ctl/self_test.h"
#include "client/ctl/spawn.h"
#include "client/ctl/text.h"
#include "proto/address.h"
#include "proto/advice.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <grp.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

struct doctor {
    struct session *session;
    json_t *findings;
    int faults;
    const json_t *devices;
};

#define SAY(doctor, ...) session_format((doctor)->session, __VA_ARGS__)

/* A NULL remedy means that all is well. It is shown at once, since the next check may be slow. */
static void find(struct doctor *doctor, const char *check, const char *finding,
                 const char *remedy) {
    doctor->faults += remedy != NULL;
    json_array_append_new(doctor->findings,
                          json_pack("{ss sb ss ss*}", "check", check, "ok", !remedy, "finding",
                                    finding, "remedy", remedy));
    if (session_option(doctor->session, OPTION_JSON))
        return;
    printf("%-6s%-9s", remedy ? "FAULT" : "ok", check);
    text_write(stdout, finding);
    printf(remedy ? "\n%15sTo mend it, %s.\n" : "\n", "", remedy);
    fflush(stdout);
}

static const char *environment_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static const glob_t *find_paths(struct doctor *doctor, const char *pattern) {
    glob_t *paths = session_allocate(doctor->session, 1, sizeof *paths);
    glob(pattern, GLOB_BRACE, NULL, paths);
    return OWN(doctor->session, globfree, paths);
}

/* Checks one ICD file, and returns the library that it names. */
static const char *check_icd_file(struct doctor *doctor, const char *path) {
    char library[4096] = "";
    FILE *file = fopen(path, "re");
    if (!file) {
        find(doctor, "drivers", SAY(doctor, "%s cannot be read: %s", path, strerror(errno)),
             SAY(doctor, "run `chmod a+r %s`", path));
        return "";
    }
    if (fgets(library, sizeof library, file))
        library[strcspn(library, "\n")] = '\0';
    fclose(file);
    if (*library && dlopen(library, RTLD_LAZY))
        find(doctor, "drivers", SAY(doctor, "%s loads %s", path, library), NULL);
    else
        find(doctor, "drivers",
             SAY(doctor, "%s loads no driver: %s", path, *library ? dlerror() : "it is empty"),
             "install that driver, or remove the file");
    return SAY(doctor, "%s", library);
}

static void check_drivers(struct doctor *doctor) {
    static const char *const known[][2] = {{"nvidia", "libnvidia-opencl.so.1"},
                                           {"amdocl64", "libamdocl64.so"},
                                           {"pocl", "libpocl.so.2"}};
    const char *folder = environment_or("OCL_ICD_VENDORS", "/etc/OpenCL/vendors");
    struct stat about;
    if (stat(folder, &about) == 0 && !S_ISDIR(about.st_mode))
        return; /* one driver has been chosen on purpose */
    const glob_t *files = find_paths(doctor, SAY(doctor, "%s/*.icd", folder));
    const char *named = environment_or("OCL_ICD_FILENAMES", "");
    for (size_t i = 0; i < files->gl_pathc; i++)
        named = SAY(doctor, "%s %s", named, check_icd_file(doctor, files->gl_pathv[i]));
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        const char *library = known[i][1];
        const char *stem = SAY(doctor, "%.*s", (int)strcspn(library, "."), library);
        bool is_found_anyway = i == 0 && !getenv("OCL_ICD_VENDORS"); /* by gpufused */
        if (!is_found_anyway && !strstr(named, stem) && dlopen(library, RTLD_LAZY))
            find(doctor, "drivers",
                 SAY(doctor, "%s is installed, but no ICD file in %s names it", library, folder),
                 SAY(doctor, "run `mkdir -p %s && echo %s > %s/%s.icd`", folder, library, folder,
                     known[i][0]));
    }
}

static const char *remedy_for_access(struct doctor *doctor, const char *path) {
    struct stat about;
    const struct group *group = stat(path, &about) == 0 ? getgrgid(about.st_gid) : NULL;
    if (!group || about.st_gid == 0 || !(about.st_mode & S_IWGRP))
        return SAY(doctor, "ask the owner of %s, and of its folders, to let you in", path);
    return SAY(doctor, "run `sudo usermod -aG %s $USER`, and log in again", group->gr_name);
}

static const json_t *find_device(const struct doctor *doctor, const char *key, const char *value) {
    size_t index;
    const json_t *device;
    json_array_foreach(doctor->devices, index, device) {
        if (strcmp(field_text(device, key), value) == 0)
            return device;
    }
    return NULL;
}

/* Why a GPU that the kernel knows is not among OpenCL's. */
static void check_hidden_gpu(struct doctor *doctor) {
    const glob_t *nodes = find_paths(doctor, "/dev/{nvidiactl,kfd,dri/renderD*}");
    for (size_t i = 0; i < nodes->gl_pathc; i++) {
        const char *node = nodes->gl_pathv[i];
        const char *remedy = "install its maker's OpenCL driver, with its ICD file";
        if (access(node, R_OK | W_OK) < 0)
            remedy = remedy_for_access(doctor, node);
        else if (strstr(node, "nvidia") && access("/dev/nvidia-uvm", F_OK) < 0)
            remedy = "run `nvidia-modprobe -u -c0` to load nvidia-uvm";
        find(doctor, "devices", SAY(doctor, "%s is there, but OpenCL offers no GPU", node), remedy);
    }
}

static void check_devices(struct doctor *doctor) {
    const json_t *report = spawn_list_devices(doctor->session), *device;
    doctor->devices = json_object_get(report, "devices");
    if (!report)
        find(doctor, "devices", doctor->session->error.message, "install gpufused");
    else if (json_array_size(doctor->devices) == 0)
        find(doctor, "devices", "OpenCL offers no device", ADVICE_INSTALL_DRIVER);
    size_t index;
    json_array_foreach(doctor->devices, index, device) {
        find(doctor, "devices",
             SAY(doctor, "%s: %s", field_text(device, "type"), field_text(device, "name")), NULL);
    }
    if (report && !find_device(doctor, "type", "gpu"))
        check_hidden_gpu(doctor);
}

static void check_absent_daemon(struct doctor *doctor) {
    struct session *session = doctor->session;
    const char *remedy = "run `systemctl enable --now gpufuse.socket`, with or without --user; "
                         "or run `gpufused --background`; or give commands --private";
    struct addresses addresses = {0};
    address_resolve(session_option(session, OPTION_SOCKET),
                    session_option(session, OPTION_INSTANCE), &addresses, NULL);
    for (int i = 0; i < addresses.count; i++)
        if (access(addresses.list[i].sun_path, W_OK) < 0 && errno == EACCES)
            remedy = remedy_for_access(doctor, addresses.list[i].sun_path);
    if (session->error.code == GPUFUSE_ERROR_TIMEOUT)
        remedy = "wait for it to start, continue it with SIGCONT, or restart it";
    find(doctor, "daemon", session->error.message, remedy);
}

/* Where a daemon of this user would keep its cache, and PoCL its own. */
static void check_own_cache(struct doctor *doctor) {
    const char *usual = SAY(doctor, "%s/.cache", environment_or("HOME", ""));
    const char *folder = SAY(doctor, "%s/gpufuse", environment_or("XDG_CACHE_HOME", usual));
    char *nearest = SAY(doctor, "%s", folder);
    while (access(nearest, F_OK) < 0 && errno == ENOENT)
        nearest = dirname(nearest);
    if (access(SAY(doctor, "%s/.", nearest), W_OK) == 0)
        find(doctor, "cache", SAY(doctor, "%s can be written", folder), NULL);
    else
        find(doctor, "cache", SAY(doctor, "%s cannot be written: %s", folder, strerror(errno)),
             "make it a folder that you can write, or set XDG_CACHE_HOME");
}

static void check_daemon(struct doctor *doctor, const json_t *status) {
    const char *name = field_text(status, "device");
    find(doctor, "daemon",
         SAY(doctor, "gpufused %s runs on %s", field_text(status, "release"), name), NULL);
    const json_t *gpu = find_device(doctor, "type", "gpu");
    if (gpu && strcmp(field_text(find_device(doctor, "name", name), "type"), "cpu") == 0)
        find(doctor, "daemon",
             SAY(doctor, "it uses the CPU, though %s is there", field_text(gpu, "name")),
             "restart it with --device gpu; if it then finds none, let its user open the GPU");
    if (*field_text(status, "cache_fault"))
        find(doctor, "cache", field_text(status, "cache_fault"),
             "give the daemon a cache that it can write, on a disk with room, and restart it");
    else
        find(doctor, "cache", "the daemon has no trouble with its cache", NULL);
}

static void note_answer(void *doctor, bool passed, const char *finding) {
    find(doctor, "kernels", finding,
         passed ? NULL : "update the driver or use another device, and report this to gpufuse");
}

static void examine(struct session *session, char *const *operands) {
    (void)operands;
    json_t *report = session_own_json(session, json_pack("{s[]}", "findings"));
    struct doctor doctor = {session, json_object_get(report, "findings"), 0, NULL};
    check_drivers(&doctor);
    check_devices(&doctor);
    if (session_try_connect(session)) {
        check_daemon(&doctor, session_request(session, "status", NULL, NULL));
        if (session_option(session, OPTION_SELF_TEST))
            self_test_run(session, note_answer, &doctor);
    } else {
        check_absent_daemon(&doctor);
        check_own_cache(&doctor);
    }
    session_print_json(session, report);
    if (doctor.faults > 0)
        session_fail(session, "found %s", phrase_count(doctor.faults, "fault").text);
}

const struct subcommand command_doctor = {
    .name = "doctor",
    .summary = "find what is wrong with the set-up",
    .details =
        "Checks the OpenCL drivers, the devices, the daemon and its cache, and says how to mend\n"
        "each fault. Exits with 1 if there is one. --self-test takes about a minute, and tells\n"
        "whether to trust a device and its driver.",
    .example = "doctor",
    .options = TAKES(SELF_TEST) | TAKES(JSON) | TAKES_DAEMON,
    .is_impatient = true,
    .run = examine,
};
