/* Asks program.h for kernels that no job waits for, on the real device, and prints what it is told.
 * test_builds.py reads that. As a daemon's copy would, it also serves as its own compile helper. */
#include "daemon/runtime/runtime.h"

#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct waiter {
    struct program_notice notice;
    sem_t told;
};

static void waiter_tell(struct program_notice *notice) {
    sem_post(&CONTAINER_OF(notice, struct waiter, notice)->told);
}

static void build_ahead(struct programs *programs, const char *name, const char *source) {
    struct kernel kernel = {.name = name, .source = source};
    struct waiter waiter = {.notice.tell = waiter_tell};
    struct gpufuse_error error;
    sem_init(&waiter.told, 0, 0);
    printf("%s: at hand %d", name, program_is_at_hand(programs, &kernel));
    struct program *program =
        program_request(programs, &kernel, URGENCY_AHEAD, (struct origin){0}, &error);
    if (program_notify(program, &waiter.notice))
        sem_wait(&waiter.told);
    printf(", building %d", program_notify(program, &waiter.notice));
    printf(", at hand %d", program_is_at_hand(programs, &kernel));
    printf(", built %d\n", program_await(program, &error));
    program_release(program);
}

/* The helper of low priority never answers, so only starting again elsewhere ends this. */
static void build_for_a_job_after_all(struct programs *programs) {
    struct kernel kernel = {.name = "late", .source = "kernel void late(global int *x) {}"};
    struct gpufuse_error error;
    puts("stop the helper");
    fflush(stdout);
    getchar();
    struct program *ahead =
        program_request(programs, &kernel, URGENCY_AHEAD, (struct origin){0}, &error);
    usleep(200000);
    program_release(program_request(programs, &kernel, URGENCY_JOB, (struct origin){0}, &error));
    printf("late: built %d\n", program_await(ahead, &error));
    program_release(ahead);
}

int main(int count, char **words) {
    static const struct settings settings = {
        .cache_size = UNLIMITED, .assistants = 1, .idle_seconds = 60, .build_seconds = 600};
    struct runtime runtime = {0};
    struct gpufuse_error error;
    if (count != 2 || sodium_init() < 0)
        return 2;
    if (strcmp(words[1], "--assist") == 0)
        return !compile_helper_serve(NULL, NULL, &error);
    struct runtime_options options = {.cache_path = words[1], .settings = &settings};
    bool opened = runtime_open(&runtime, &options, &error);
    if (opened) {
        struct programs *programs = runtime.engine.programs;
        build_ahead(programs, "sound", "kernel void sound(global int *x) { *x = 1; }");
        build_ahead(programs, "broken", "kernel void broken(global int *x) { *x = y; }");
        struct program_counts counts = programs_count(programs);
        printf("%d compiled, %d for jobs\n", (int)counts.compiles, (int)counts.foreground_compiles);
        build_for_a_job_after_all(programs);
    }
    runtime_close(&runtime);
    return !opened;
}
