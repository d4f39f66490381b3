#include "client/ctl/npz.h"

#include "client/import/npy.h"
#include "proto/error.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <zip.h>

#define UNNAMED "arr_0.npy"
#define DEFLATE_BEST_RATIO 1032

/* libzip brings libcrypto, whose loading would add half to the time of a small job's command. So it
 * is loaded when it is first called. */
#define ZIP(name) ((__typeof__(&zip_##name))library_function(session, "zip_" #name))

static void *library_function(struct session *session, const char *name) {
    void *library = dlopen(ZIP_LIBRARY, RTLD_LAZY);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function)
        session_fail(session, "NPZ files need libzip: %s", dlerror());
    return function;
}

bool npz_recognise(const char *path) {
    struct stat about;
    char start[2];
    FILE *file = stat(path, &about) == 0 && S_ISREG(about.st_mode) ? fopen(path, "re") : NULL;
    bool is_zip = file && fread(start, sizeof start, 1, file) == 1 && memcmp(start, "PK", 2) == 0;
    if (file)
        fclose(file);
    return is_zip;
}

static zip_t *archive_open(struct session *session, const char *path, int flags) {
    int code;
    zip_t *archive = ZIP(open)(path, flags, &code);
    if (archive)
        return archive;
    zip_error_t cause;
    ZIP(error_init_with_code)(&cause, code);
    const char *reason = session_format(session, "%s", ZIP(error_strerror)(&cause));
    ZIP(error_fini)(&cause);
    session_fail(session, "%s cannot be opened as an NPZ file: %s", path, reason);
}

static zip_int64_t archive_find(struct session *session, zip_t *archive, const char *name) {
    return ZIP(name_locate)(archive, session_format(session, "%s.npy", name), 0);
}

bool npz_holds(struct session *session, const char *path, const char *name) {
    zip_t *archive = archive_open(session, path, ZIP_RDONLY);
    bool holds = archive_find(session, archive, name) >= 0;
    ZIP(discard)(archive);
    return holds;
}

static bool member_read(struct session *session, zip_t *archive, zip_uint64_t index,
                        uint64_t archive_size, struct bytes *bytes) {
    struct gpufuse_error *error = &session->error;
    zip_stat_t about;
    if (ZIP(stat_index)(archive, index, 0, &about) != 0 ||
        about.size / DEFLATE_BEST_RATIO > archive_size)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it claims more bytes than it can hold");
    *bytes = (struct bytes){session_allocate(session, about.size + 1, 1), about.size};
    zip_file_t *member = ZIP(fopen_index)(archive, index, 0);
    if (!member)
        return error_set(error, GPUFUSE_ERROR_INVALID, "%s", ZIP(strerror)(archive));
    /* The checksum is compared only by a read that meets the end. */
    size_t size = 0;
    zip_int64_t got;
    while ((got = ZIP(fread)(member, bytes->data + size, about.size + 1 - size)) > 0)
        size += (size_t)got;
    bool is_whole = got == 0 && size == about.size;
    if (!is_whole)
        error_set(error, GPUFUSE_ERROR_INVALID, "it is damaged: %s",
                  got < 0 ? ZIP(file_strerror)(member) : "its size is not the one recorded");
    ZIP(fclose)(member);
    return is_whole;
}

static bool archive_read(struct session *session, zip_t *archive, uint64_t archive_size,
                         const char *name, struct gpufuse_array *array) {
    struct gpufuse_error *error = &session->error;
    zip_int64_t index = archive_find(session, archive, name);
    zip_int64_t count = ZIP(get_num_entries)(archive, 0);
    if (index < 0 && count == 1)
        index = ZIP(name_locate)(archive, UNNAMED, 0);
    if (index < 0)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "it has no array \"%s\" (it has %lld; the first is \"%s\")", name,
                         (long long)count, count > 0 ? ZIP(get_name)(archive, 0, 0) : "");
    struct bytes file = {0};
    if (!member_read(session, archive, (zip_uint64_t)index, archive_size, &file))
        return false;
    if (!npy_recognise(file))
        return error_set(error, GPUFUSE_ERROR_INVALID, "its \"%s\" is not an NPY file", name);
    return npy_decode(&session->zone, file, array, error);
}

struct gpufuse_array *npz_read(struct session *session, const char *path, const char *name) {
    struct stat about = {0};
    stat(path, &about);
    zip_t *archive = OWN(session, ZIP(discard), archive_open(session, path, ZIP_RDONLY));
    struct gpufuse_array *array = session_allocate(session, 1, sizeof *array);
    if (archive_read(session, archive, (uint64_t)about.st_size, name, array))
        return array;
    error_prefix(&session->error, "%s", path);
    return NULL;
}

static bool archive_add(struct session *session, zip_t *archive, const struct named_array *named) {
    char *header = session_allocate(session, NPY_HEADER_CAPACITY, 1);
    zip_buffer_fragment_t parts[] = {{(zip_uint8_t *)header, npy_header(header, &named->array)},
                                     {(zip_uint8_t *)named->array.data, named->array.size}};
    const char *name = session_format(session, "%s.npy", named->name);
    zip_source_t *source = ZIP(source_buffer_fragment)(archive, parts, parts[1].length ? 2 : 1, 0);
    zip_int64_t index = source ? ZIP(file_add)(archive, name, source, ZIP_FL_ENC_UTF_8) : -1;
    if (index < 0)
        ZIP(source_free)(source);
    return index >= 0 &&
           ZIP(set_file_compression)(archive, (zip_uint64_t)index, ZIP_CM_STORE, 0) == 0;
}

void npz_write(struct session *session, const char *path, const struct named_array *arrays,
               size_t count) {
    zip_t *archive = archive_open(session, path, ZIP_CREATE | ZIP_TRUNCATE);
    size_t added = 0;
    while (added < count && archive_add(session, archive, &arrays[added]))
        added++;
    if (added == count && ZIP(close)(archive) == 0)
        return;
    OWN(session, ZIP(discard), archive);
    session_fail(session, "cannot write %s: %s", path, ZIP(strerror)(archive));
}
