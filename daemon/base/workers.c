#include "daemon/base/workers.h"

#include "daemon/base/allocate.h"

#include <pthread.h>

struct workers {
    const char *name;
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    struct list ordinary, spare;
    size_t load;
    bool stopping;
    size_t thread_count, limit;
    pthread_t threads[];
};

static void *workers_main(void *argument) {
    struct workers *workers = argument;
    pthread_setname_np(pthread_self(), workers->name);
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        bool spare = list_is_empty(&workers->ordinary);
        struct list *link = list_take(spare ? &workers->spare : &workers->ordinary);
        if (!link) {
            pthread_cond_wait(&workers->posted, &workers->lock);
            continue;
        }
        struct task *task = CONTAINER_OF(link, struct task, link);
        pthread_mutex_unlock(&workers->lock);
        task->run(task);
        pthread_mutex_lock(&workers->lock);
        if (--workers->load == 0)
            pthread_cond_broadcast(&workers->drained);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static bool workers_grow(struct workers *workers) {
    if (pthread_create(&workers->threads[workers->thread_count], NULL, workers_main, workers) != 0)
        return false;
    workers->thread_count++;
    return true;
}

struct workers *workers_create(const char *name, size_t limit, struct gpufuse_error *error) {
    struct workers *workers = allocate(1, sizeof *workers + limit * sizeof(pthread_t), error);
    if (!workers)
        return NULL;
    workers->name = name;
    workers->limit = limit;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->posted, NULL);
    pthread_cond_init(&workers->drained, NULL);
    list_init(&workers->ordinary);
    list_init(&workers->spare);
    if (workers_grow(workers))
        return workers;
    free(workers);
    error_set(error, GPUFUSE_ERROR_MEMORY, "cannot start a thread");
    return NULL;
}

void workers_drain(struct workers *workers) {
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    while (workers->load > 0)
        pthread_cond_wait(&workers->drained, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
}

void workers_free(struct workers *workers) {
    if (!workers)
        return;
    workers_drain(workers);
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->thread_count; i++)
        pthread_join(workers->threads[i], NULL);
    free(workers);
}

static void workers_queue(struct workers *workers, struct list *queue, struct task *task) {
    pthread_mutex_lock(&workers->lock);
    list_append(queue, &task->link);
    if (++workers->load > workers->thread_count && workers->thread_count < workers->limit)
        workers_grow(workers); /* failing that, the task waits for a thread that exists */
    pthread_cond_signal(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
}

void workers_post(struct workers *workers, struct task *task, void (*run)(struct task *)) {
    task->run = run;
    workers_queue(workers, &workers->ordinary, task);
}

void workers_post_spare(struct workers *workers, struct task *task, void (*run)(struct task *)) {
    task->run = run;
    workers_queue(workers, &workers->spare, task);
}

void workers_hasten(struct workers *workers, struct task *task) {
    pthread_mutex_lock(&workers->lock);
    if (!list_is_empty(&task->link)) {
        list_remove(&task->link);
        list_append(&workers->ordinary, &task->link);
    }
    pthread_mutex_unlock(&workers->lock);
}

size_t workers_load(struct workers *workers) {
    pthread_mutex_lock(&workers->lock);
    size_t load = workers->load;
    pthread_mutex_unlock(&workers->lock);
    return load;
}
