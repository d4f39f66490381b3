/* Intrusive, circular, doubly linked lists. A list and a place in one are the same type, so joining
 * and leaving never allocate and never fail. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next, *previous;
};

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove `item`, but no other. */
#define LIST_EACH(item, head)                                                                      \
    for (struct list * (item) = (head)->next, *after_##item = (item)->next; (item) != (head);      \
         (item) = after_##item, after_##item = (item)->next)

static inline void list_init(struct list *list) {
    list->next = list->previous = list;
}

static inline bool list_is_empty(const struct list *list) {
    return list->next == list;
}

static inline void list_append(struct list *list, struct list *item) {
    *item = (struct list){.next = list, .previous = list->previous};
    list->previous->next = item;
    list->previous = item;
}

/* Harmless for an initialised item that is in no list. */
static inline void list_remove(struct list *item) {
    item->previous->next = item->next;
    item->next->previous = item->previous;
    list_init(item);
}

/* Removes and returns the first item, or NULL. */
static inline struct list *list_take(struct list *list) {
    struct list *first = list->next;
    if (first == list)
        return NULL;
    list->next = first->next;
    list->next->previous = list;
    list_init(first);
    return first;
}

/* Moves every item of `from` to the end of `to`. */
static inline void list_move(struct list *to, struct list *from) {
    for (struct list *item; (item = list_take(from));)
        list_append(to, item);
}
