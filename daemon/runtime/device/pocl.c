#include "daemon/runtime/device/pocl.h"

#include "daemon/base/allocate.h"
#include "daemon/base/folders.h"
#include "daemon/base/list.h"
#include "daemon/base/log.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define FOLDER_PREFIX "gpufuse-pocl-"
#define ROOM_BYTES (2 << 20) /* what a large kernel's files take */

/* A binary's header names its folder: two of these letters, a slash, and the rest. */
#define NAME_LETTERS "ABCDEFGHIJKLMNOP"
#define NAME_LENGTH 40
#define HEADER_BYTES 128

struct pocl {
    char folder[PATH_MAX]; /* empty if PoCL chooses it */
    int lock;              /* on the folder, if it is our own; else -1 */
    pthread_mutex_t mutex;
    struct list held;
};

struct pocl_files {
    struct list link;
    struct pocl *pocl;
    size_t holders;
    char name[NAME_LENGTH + 1];
};

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX)
        nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* A descriptor that holds the folder's lock; -1 if it is gone, locked or another user's. */
static int lock_folder(int parent, const char *name) {
    struct stat about;
    int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0 || (flock(folder, LOCK_EX | LOCK_NB) == 0 && fstat(folder, &about) == 0 &&
                       about.st_nlink > 0 && about.st_uid == geteuid()))
        return folder;
    close(folder);
    return -1;
}

static void remove_abandoned_folders(const char *parent) {
    DIR *listing = opendir(parent);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        bool is_ours = strncmp(entry->d_name, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) == 0;
        int lock = is_ours ? lock_folder(dirfd(listing), entry->d_name) : -1;
        if (lock >= 0) {
            remove_tree(parent, entry->d_name);
            close(lock);
        }
    }
    closedir(listing);
}

static bool folder_takes_kernels(const char *folder, struct gpufuse_error *error) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/room-XXXXXX", folder);
    int file = make_parent_folders(path, NULL) ? mkostemp(path, O_CLOEXEC) : -1;
    if (file < 0)
        return error_from_errno(error, "PoCL cannot write its cache in %s", folder);
    unlink(path);
    struct statvfs disk = {0};
    fstatvfs(file, &disk);
    int failure = posix_fallocate(file, 0, ROOM_BYTES);
    close(file);
    if ((errno = failure))
        return error_from_errno(error, "PoCL cannot write its cache in %s", folder);
    return !(disk.f_flag & ST_NOEXEC) ||
           error_set(error, GPUFUSE_ERROR_SYSTEM,
                     "PoCL cannot run kernels from %s, which is mounted noexec", folder);
}

static bool pocl_settle_in(struct pocl *pocl, const char *parent, struct gpufuse_error *error) {
    remove_abandoned_folders(parent);
    if (!folder_takes_kernels(parent, error))
        return false;
    /* Until it is locked, another process may take it for abandoned. */
    for (int attempt = 0; pocl->lock < 0 && attempt < 3; attempt++)
        if (snprintf(pocl->folder, PATH_MAX, "%s/" FOLDER_PREFIX "XXXXXX", parent) < PATH_MAX &&
            mkdtemp(pocl->folder))
            pocl->lock = lock_folder(AT_FDCWD, pocl->folder);
    return (pocl->lock >= 0 && setenv("POCL_CACHE_DIR", pocl->folder, 1) == 0) ||
           error_from_errno(error, "cannot make a folder for PoCL in %s", parent);
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static void pocl_choose_folder(struct pocl *pocl) {
    char usual[PATH_MAX] = "";
    const char *temporary = variable("TMPDIR") ? variable("TMPDIR") : "/tmp";
    if (variable("POCL_CACHE_DIR"))
        snprintf(usual, sizeof usual, "%s", variable("POCL_CACHE_DIR"));
    else if (variable("XDG_CACHE_HOME"))
        snprintf(usual, sizeof usual, "%s/gpufuse", variable("XDG_CACHE_HOME"));
    else if (variable("HOME"))
        snprintf(usual, sizeof usual, "%s/.cache/gpufuse", variable("HOME"));
    if (variable("POCL_KERNEL_CACHE")) {
        stpcpy(pocl->folder, variable("POCL_CACHE_DIR") ? usual : "");
        return;
    }
    struct gpufuse_error error;
    if (pocl_settle_in(pocl, *usual ? usual : temporary, &error))
        return;
    if (pocl_settle_in(pocl, temporary, NULL))
        log_write(LOG_INFO, "%s; %s is used instead", error.message, temporary);
    else
        stpcpy(pocl->folder, usual);
}

struct pocl *pocl_prepare(bool has_teams, struct gpufuse_error *error) {
    struct pocl *pocl = allocate(1, sizeof *pocl, error);
    if (!pocl)
        return NULL;
    pocl->lock = -1;
    pthread_mutex_init(&pocl->mutex, NULL);
    list_init(&pocl->held);
    pocl_choose_folder(pocl);
    /* Left alone, PoCL compiles each kernel a second time at its first launch, holding up every
     * client's jobs while it does. This way a binary holds all of the machine code. */
    setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", 0);
    /* PoCL 3.1's vectoriser packs a work-item's conditions into the bits of one byte, and after a
     * barrier may read them back as a byte each. */
    if (has_teams)
        setenv("POCL_WORK_GROUP_METHOD", "loops", 0);
    return pocl;
}

void pocl_free(struct pocl *pocl) {
    if (pocl && pocl->lock >= 0) {
        remove_tree(pocl->folder, "");
        close(pocl->lock);
    }
    free(pocl);
}

/* 0 if the system does not say. */
static long count_mappings(void) {
    long count = 0;
    FILE *file = fopen("/proc/self/maps", "re");
    if (!file)
        return 0;
    for (int letter; (letter = getc_unlocked(file)) != EOF;)
        count += letter == '\n';
    fclose(file);
    return count;
}

static long most_mappings(void) {
    char text[32];
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    bool known = file && fgets(text, sizeof text, file);
    if (file)
        fclose(file);
    return known ? strtol(text, NULL, 10) : LONG_MAX;
}

bool pocl_has_room(struct pocl *pocl, bool is_needed, struct gpufuse_error *error) {
    if (!pocl)
        return true;
    long count = count_mappings(), most = most_mappings();
    if (count > most - most / (is_needed ? 16 : 2))
        return error_set(error, GPUFUSE_ERROR_MEMORY,
                         "the daemon has %ld of the %ld mappings that vm.max_map_count allows, and "
                         "PoCL keeps some for every kernel that has run; restart the daemon, or "
                         "raise that limit",
                         count, most);
    return !*pocl->folder || folder_takes_kernels(pocl->folder, error);
}

static bool binary_names_folder(const unsigned char *binary, size_t size,
                                char name[NAME_LENGTH + 1]) {
    name[NAME_LENGTH] = '\0';
    for (size_t at = 0; at + NAME_LENGTH <= size && at < HEADER_BYTES; at++) {
        memcpy(name, binary + at, NAME_LENGTH);
        if (strspn(name, NAME_LETTERS) == 2 && name[2] == '/' &&
            strspn(name + 3, NAME_LETTERS) == NAME_LENGTH - 3)
            return true;
    }
    return false;
}

struct pocl_files *pocl_files_hold(struct pocl *pocl, const unsigned char *binary, size_t size) {
    struct pocl_files wanted = {.pocl = pocl}, *files = NULL;
    if (!pocl || pocl->lock < 0 || !binary || !binary_names_folder(binary, size, wanted.name))
        return NULL;
    pthread_mutex_lock(&pocl->mutex);
    LIST_EACH(link, &pocl->held) {
        if (strcmp(CONTAINER_OF(link, struct pocl_files, link)->name, wanted.name) == 0)
            files = CONTAINER_OF(link, struct pocl_files, link);
    }
    if (!files && (files = malloc(sizeof *files))) {
        *files = wanted;
        list_append(&pocl->held, &files->link);
    }
    if (files)
        files->holders++;
    pthread_mutex_unlock(&pocl->mutex);
    return files;
}

void pocl_files_release(struct pocl_files *files) {
    if (!files)
        return;
    struct pocl *pocl = files->pocl;
    pthread_mutex_lock(&pocl->mutex);
    if (--files->holders == 0) {
        remove_tree(pocl->folder, files->name);
        list_remove(&files->link);
        free(files);
    }
    pthread_mutex_unlock(&pocl->mutex);
}
