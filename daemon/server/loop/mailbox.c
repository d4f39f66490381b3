#include "daemon/server/loop/mailbox.h"

int mailbox_open(struct mailbox *mailbox, uv_loop_t *loop) {
    pthread_mutexattr_t adaptive;
    pthread_mutexattr_init(&adaptive);
    pthread_mutexattr_settype(&adaptive, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&mailbox->lock, &adaptive);
    list_init(&mailbox->tasks);
    return uv_async_init(loop, &mailbox->bell, NULL);
}

/* The bell is rung under the lock, since the last delivery lets the loop close it. */
void mailbox_post(struct mailbox *mailbox, struct task *task, void (*run)(struct task *)) {
    task->run = run;
    pthread_mutex_lock(&mailbox->lock);
    list_append(&mailbox->tasks, &task->link);
    mailbox->has_mail = true;
    if (!mailbox->is_polled)
        uv_async_send(&mailbox->bell);
    pthread_mutex_unlock(&mailbox->lock);
}

bool mailbox_deliver(struct mailbox *mailbox) {
    if (!mailbox->has_mail)
        return false;
    struct list tasks;
    list_init(&tasks);
    pthread_mutex_lock(&mailbox->lock);
    list_move(&tasks, &mailbox->tasks);
    mailbox->has_mail = false;
    pthread_mutex_unlock(&mailbox->lock);
    for (struct list *link; (link = list_take(&tasks));) {
        struct task *task = CONTAINER_OF(link, struct task, link);
        task->run(task);
    }
    return true;
}

void gate_init(struct gate *gate, struct workers *workers, struct mailbox *mailbox, size_t width) {
    *gate = (struct gate){.workers = workers, .mailbox = mailbox, .room = width};
    list_init(&gate->waiting);
}

static void detour_work(struct task *task);

static void gate_admit(struct gate *gate) {
    for (struct list *link; gate->room > 0 && (link = list_take(&gate->waiting)); gate->room--)
        workers_post(gate->workers, CONTAINER_OF(link, struct task, link), detour_work);
}

static void detour_resume(struct task *task) {
    struct detour *detour = CONTAINER_OF(task, struct detour, task);
    detour->gate->room++;
    gate_admit(detour->gate);
    detour->resume(detour);
}

static void detour_work(struct task *task) {
    struct detour *detour = CONTAINER_OF(task, struct detour, task);
    detour->work(detour);
    mailbox_post(detour->gate->mailbox, task, detour_resume);
}

void detour_start(struct detour *detour, struct gate *gate, void (*work)(struct detour *),
                  void (*resume)(struct detour *)) {
    *detour = (struct detour){.gate = gate, .work = work, .resume = resume};
    list_append(&gate->waiting, &detour->task.link);
    gate_admit(gate);
}
