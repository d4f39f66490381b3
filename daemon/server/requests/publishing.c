#include "daemon/server/requests/publishing.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "daemon/server/requests/ranges.h"
#include "daemon/server/requests/workloads.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NAME_SIZE 256
#define MAX_PUBLICATIONS 1024 /* of one user */

struct publication {
    struct list link;
    char name[NAME_SIZE];
    struct workload *workload;
};

struct publisher {
    struct list link;
    uv_process_t process;
    char name[NAME_SIZE];
    bool is_dismissed;
};

struct open_request {
    struct deferral deferral;
    struct list link;
    char name[NAME_SIZE];
};

struct publish_request {
    struct deferral deferral;
    char name[NAME_SIZE];
    bool is_for_everyone;
    struct range_walk walk;
};

static struct publication *publication_find(struct list *publications, const char *name) {
    LIST_EACH(link, publications)
    if (strcmp(CONTAINER_OF(link, struct publication, link)->name, name) == 0)
        return CONTAINER_OF(link, struct publication, link);
    return NULL;
}

static void publication_free(struct publication *publication) {
    list_remove(&publication->link);
    workload_release(publication->workload);
    free(publication);
}

void publications_clear(struct list *publications) {
    LIST_EACH(link, publications)
    publication_free(CONTAINER_OF(link, struct publication, link));
}

void publications_write(struct publishing *publishing, struct user *user, struct writer *reply) {
    struct list *own = &user->publications;
    writer_array(reply, "published");
    LIST_EACH(link, own)
    writer_text(reply, NULL, CONTAINER_OF(link, struct publication, link)->name);
    LIST_EACH(link, &publishing->publications) {
        const char *name = CONTAINER_OF(link, struct publication, link)->name;
        if (!publication_find(own, name))
            writer_text(reply, NULL, name);
    }
    writer_end(reply);
}

static bool call_read_name(const struct call *call, char name[NAME_SIZE],
                           struct gpufuse_error *error) {
    return message_text(call->fields, "name", FIELD_REQUIRED, name, NAME_SIZE, error) &&
           (*name || error_set(error, GPUFUSE_ERROR_INVALID, "the name is empty"));
}

/* Opening */

static bool opening_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    const char *name = ((struct open_request *)deferral)->name;
    struct client *client = deferral->request.client;
    struct publication *found = publication_find(&client->user->publications, name);
    if (!found && !(found = publication_find(&deferral->services->publishing.publications, name)))
        return error_set(error, GPUFUSE_ERROR_NOT_FOUND, "no workload is published as \"%s\"",
                         name);
    return workload_hand_out(found->workload, client, &deferral->reply, error);
}

static bool name_is_on_its_way(struct publishing *publishing, const char *name) {
    LIST_EACH(link, &publishing->publishers)
    if (strcmp(CONTAINER_OF(link, struct publisher, link)->name, name) == 0)
        return true;
    return false;
}

bool handle_open(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.conclude = opening_conclude};
    struct publishing *publishing = &call->services->publishing;
    char name[NAME_SIZE];
    struct open_request *opening =
        call_read_name(call, name, error)
            ? deferral_create(call, sizeof *opening, &hooks, RESOURCE_HANDLES, error)
            : NULL;
    if (!opening)
        return false;
    memcpy(opening->name, name, NAME_SIZE);
    if (name_is_on_its_way(publishing, name))
        list_append(&publishing->parked_opens, &opening->link);
    else
        deferral_end(&opening->deferral);
    return true;
}

/* Publishing */

static struct publisher *publisher_of(struct services *services, const struct client *client) {
    LIST_EACH(link, &services->publishing.publishers) {
        struct publisher *publisher = CONTAINER_OF(link, struct publisher, link);
        if (publisher->process.pid == client->pid && client->user == services->users.own)
            return publisher;
    }
    return NULL;
}

static bool publications_add(struct list *publications, const char name[NAME_SIZE],
                             struct workload *workload, struct gpufuse_error *error) {
    struct publication *old = publication_find(publications, name);
    size_t count = 0;
    LIST_EACH(link, publications)
    count++;
    if (!old && count == MAX_PUBLICATIONS)
        return error_set(error, GPUFUSE_ERROR_LIMIT, "a user may publish %d names at most",
                         MAX_PUBLICATIONS);
    struct publication *publication = allocate(1, sizeof *publication, error);
    if (!publication)
        return false;
    memcpy(publication->name, name, NAME_SIZE);
    publication->workload = workload;
    workload->references++;
    list_append(publications, &publication->link);
    if (old)
        publication_free(old);
    return true;
}

static bool publishing_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    struct publish_request *request = (struct publish_request *)deferral;
    struct client *client = deferral->request.client;
    const struct publisher *publisher = publisher_of(deferral->services, client);
    if (request->is_for_everyone && (!publisher || publisher->is_dismissed))
        return error_set(error, GPUFUSE_ERROR_CANCELLED, "the configuration has changed");
    return publications_add(request->is_for_everyone ? &deferral->services->publishing.publications
                                                     : &client->user->publications,
                            request->name, request->walk.workload, error);
}

static void publishing_dispose(struct deferral *deferral) {
    struct range_walk *walk = &((struct publish_request *)deferral)->walk;
    range_walk_clear(walk);
    workload_release(walk->workload);
}

static void publishing_end(struct range_walk *walk) {
    deferral_end(&CONTAINER_OF(walk, struct publish_request, walk)->deferral);
}

bool handle_publish(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.conclude = publishing_conclude,
                                                .dispose = publishing_dispose};
    char name[NAME_SIZE];
    struct handle *handle = call_handle_of(call, HANDLE_WORKLOAD, error);
    struct publish_request *request =
        handle && call_read_name(call, name, error)
            ? deferral_create(call, sizeof *request, &hooks, RESOURCE_BUILDS, error)
            : NULL;
    if (!request)
        return false;
    memcpy(request->name, name, NAME_SIZE);
    request->is_for_everyone = publisher_of(call->services, call->client) != NULL;
    request->walk = (struct range_walk){.workload = handle->object,
                                        .client = call->client,
                                        .error = &request->deferral.error,
                                        .done = publishing_end};
    request->walk.workload->references++;
    range_walk_read(&request->walk, call, &request->deferral.error);
    range_walk_go_on(&request->walk);
    return true;
}

bool handle_unpublish(struct call *call, struct gpufuse_error *error) {
    char name[NAME_SIZE];
    if (!call_read_name(call, name, error))
        return false;
    struct publication *own = publication_find(&call->client->user->publications, name);
    if (own) {
        publication_free(own);
        return true;
    }
    if (publication_find(&call->services->publishing.publications, name))
        return error_set(error, GPUFUSE_ERROR_DENIED,
                         "\"%s\" is published by the daemon's configuration", name);
    return error_set(error, GPUFUSE_ERROR_NOT_FOUND, "no workload is published as \"%s\"", name);
}

/* The configuration's names */

static void publisher_free(uv_handle_t *handle) {
    free(CONTAINER_OF(handle, struct publisher, process));
}

static void publisher_on_exit(uv_process_t *process, int64_t status, int signal) {
    struct publisher *publisher = CONTAINER_OF(process, struct publisher, process);
    struct publishing *publishing = process->data;
    if ((status != 0 || signal != 0) && !publisher->is_dismissed)
        log_write(LOG_ERR, "could not publish \"%s\"", publisher->name);
    list_remove(&publisher->link);
    uv_close((uv_handle_t *)process, publisher_free);
    LIST_EACH(link, &publishing->parked_opens) {
        struct open_request *opening = CONTAINER_OF(link, struct open_request, link);
        if (!name_is_on_its_way(publishing, opening->name)) {
            list_remove(link);
            deferral_end(&opening->deferral);
        }
    }
}

/* Cuts the last word off `text`, if it has the form NAME=N..M, as no model's path does. */
static char *cut_range(char *text) {
    char *word = text + strlen(text);
    while (word > text && !isblank((unsigned char)word[-1]))
        word--;
    int length = 0;
    sscanf(word, "%*[^=]=%*[0-9]..%*[0-9]%n", &length);
    if (word == text || length == 0 || word[length])
        return NULL;
    for (char *gap = word; gap > text && isblank((unsigned char)gap[-1]); gap--)
        gap[-1] = '\0';
    return word;
}

/* `path` may be followed by ranges, which are cut off it. */
static int publisher_start(struct publishing *publishing, char *name, char *path) {
    char program[PATH_MAX + sizeof "gpufusectl"];
    size_t size = PATH_MAX;
    int status = uv_exepath(program, &size);
    struct publisher *publisher = status == 0 ? allocate(1, sizeof *publisher, NULL) : NULL;
    if (!publisher)
        return status ? status : UV_ENOMEM;
    memcpy(strrchr(program, '/') + 1, "gpufusectl", sizeof "gpufusectl");
    snprintf(publisher->name, NAME_SIZE, "%s", name);
    char *words[2 * MAX_RANGES + 8] = {program, "publish", "--socket", publishing->socket};
    char **end = words + 4;
    for (char *range; end < words + 4 + 2 * MAX_RANGES && (range = cut_range(path));) {
        *end++ = "--range";
        *end++ = range;
    }
    memcpy(end, (char *[]){"--", name, path}, 3 * sizeof *end);
    uv_process_options_t options = {
        .exit_cb = publisher_on_exit,
        .file = program,
        .args = words,
        .stdio_count = 3,
        .stdio = (uv_stdio_container_t[]){{.flags = UV_IGNORE},
                                          {.flags = UV_IGNORE},
                                          {.flags = UV_INHERIT_FD, .data.fd = STDERR_FILENO}},
    };
    status = uv_spawn(publishing->loop, &publisher->process, &options);
    publisher->process.data = publishing;
    if (status == 0)
        list_append(&publishing->publishers, &publisher->link);
    else
        uv_close((uv_handle_t *)&publisher->process, publisher_free);
    return status;
}

static void publisher_dismiss(struct publisher *publisher) {
    publisher->is_dismissed = true;
    uv_process_kill(&publisher->process, SIGKILL);
}

void publishers_stop(struct publishing *publishing) {
    LIST_EACH(link, &publishing->publishers)
    publisher_dismiss(CONTAINER_OF(link, struct publisher, link));
}

/* Or else the file that loads more slowly would win. */
static void publisher_yield_name(struct publisher *publisher, const char *name) {
    if (publisher->is_dismissed || strcmp(publisher->name, name) != 0)
        return;
    log_write(LOG_WARNING, "[publish] has \"%s\" twice; the later line counts", name);
    publisher_dismiss(publisher);
}

void publishers_start(struct publishing *publishing, struct configuration *configuration) {
    publishers_stop(publishing);
    for (size_t at = 0; at < configuration->published.size;) {
        char *name = configuration->published.data + at, *path = name + strlen(name) + 1;
        at += strlen(name) + strlen(path) + 2;
        LIST_EACH(link, &publishing->publishers)
        publisher_yield_name(CONTAINER_OF(link, struct publisher, link), name);
        int status = publisher_start(publishing, name, path);
        if (status != 0)
            log_write(LOG_ERR, "cannot run gpufusectl to publish \"%s\": %s", name,
                      uv_strerror(status));
    }
    LIST_EACH(link, &publishing->publications) {
        struct publication *publication = CONTAINER_OF(link, struct publication, link);
        if (!name_is_on_its_way(publishing, publication->name))
            publication_free(publication);
    }
}
