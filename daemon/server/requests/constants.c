#include "daemon/server/requests/constants.h"

#include "daemon/base/allocate.h"
#include "proto/dtype.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define CONSTANT_ALIGNMENT 64
#define DESCRIPTION_SIZE 200

static int compare_names(const void *a, const void *b) {
    return strcmp(((const struct constant *)a)->name, ((const struct constant *)b)->name);
}

static bool constant_read(struct constant *constant, const msgpack_object *map, uint64_t size,
                          struct gpufuse_error *error) {
    struct view *view = &constant->view;
    msgpack_object_str name;
    struct extent extent;
    if (!message_check(map, FIELDS("name", "dtype", "shape", "offset"), error) ||
        !message_string(map, "name", FIELD_REQUIRED, &name, error) ||
        !message_dtype(map, "dtype", FIELD_REQUIRED, &view->dtype, error) ||
        !message_shape(map, "shape", FIELD_REQUIRED, &view->shape, error) ||
        !message_unsigned(map, "offset", FIELD_REQUIRED, &view->offset, error) ||
        !view_check(view, size, &extent, error))
        return false;
    if (view->offset % CONSTANT_ALIGNMENT != 0)
        return error_set(error, GPUFUSE_ERROR_INVALID, "its offset is not a multiple of %d",
                         CONSTANT_ALIGNMENT);
    return (constant->name = strndup(name.ptr, name.size)) || error_out_of_memory(error);
}

bool constants_read(struct constants *constants, const struct call *call,
                    struct gpufuse_error *error) {
    msgpack_object_array list = {0};
    if (!message_array(call->fields, "constants", FIELD_OPTIONAL, &list, error))
        return false;
    if (list.size == 0)
        return true;
    if (!call_check_memfd(call, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE, &constants->size,
                          error) ||
        !(constants->list = allocate(list.size, sizeof *constants->list, error)))
        return false;
    for (size_t i = 0; i < list.size; i++, constants->count++)
        if (!constant_read(&constants->list[i], &list.ptr[i], constants->size, error))
            return error_prefix(error, "constants[%zu]", i);
    qsort(constants->list, list.size, sizeof *constants->list, compare_names);
    for (size_t i = 1; i < list.size; i++)
        if (compare_names(&constants->list[i - 1], &constants->list[i]) == 0)
            return error_set(error, GPUFUSE_ERROR_INVALID, "the constant \"%s\" is given twice",
                             constants->list[i].name);
    return true;
}

bool constants_map(struct constants *constants, int descriptor, struct gpufuse_error *error) {
    if (constants->size == 0)
        return true;
    void *mapping = mmap(NULL, constants->size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map the constants");
    constants->mapping = mapping;
    return true;
}

static const char *describe(enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                            char text[DESCRIPTION_SIZE]) {
    int length = sprintf(text, "%s [", dtype_name(dtype));
    for (int axis = 0; axis < shape->rank; axis++)
        length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", shape->dims[axis]);
    sprintf(text + length, "]");
    return text;
}

static bool constants_find(struct constants *constants, const struct graph_port *port,
                           const void **contents, struct gpufuse_error *error) {
    struct constant wanted = {.name = (char *)port->name}, *found = NULL;
    char declared[DESCRIPTION_SIZE], given[DESCRIPTION_SIZE];
    describe(port->dtype, &port->shape, declared);
    if (constants->count > 0)
        found = bsearch(&wanted, constants->list, constants->count, sizeof wanted, compare_names);
    if (!found)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the constant \"%s\" has no data: bind it to a tensor of %s", port->name,
                         declared);
    if (strcmp(declared, describe(found->view.dtype, &found->view.shape, given)) != 0)
        return error_set(error, GPUFUSE_ERROR_INVALID, "the constant \"%s\" must be %s, not %s",
                         port->name, declared, given);
    found->is_bound = true;
    *contents = constants->mapping ? constants->mapping + found->view.offset : "";
    return true;
}

const void **constants_bind(struct constants *constants, const struct graph *graph,
                            struct gpufuse_error *error) {
    const void **contents = allocate(graph->constant_count, sizeof *contents, error);
    bool bound = contents != NULL;
    for (size_t i = 0; bound && i < graph->constant_count; i++)
        if (!(contents[i] = graph->constants[i].data))
            bound = constants_find(constants, &graph->constants[i], &contents[i], error);
    for (size_t i = 0; bound && i < constants->count; i++)
        if (!constants->list[i].is_bound)
            bound = error_set(error, GPUFUSE_ERROR_INVALID,
                              "the workload declares no constant \"%s\" without data",
                              constants->list[i].name);
    if (bound)
        return contents;
    free(contents);
    return NULL;
}

void constants_free(struct constants *constants) {
    for (size_t i = 0; i < constants->count; i++)
        free(constants->list[i].name);
    free(constants->list);
    if (constants->mapping)
        munmap(constants->mapping, constants->size);
    *constants = (struct constants){0};
}
