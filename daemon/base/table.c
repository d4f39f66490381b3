#include "daemon/base/table.h"

#include <stdlib.h>
#include <string.h>

static struct table_entry **table_bucket(struct table *table, const struct key *key) {
    size_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    return table->buckets ? &table->buckets[hash & (table->bucket_count - 1)] : &table->only_bucket;
}

static void table_link(struct table *table, struct table_entry *entry) {
    struct table_entry **bucket = table_bucket(table, &entry->key);
    entry->next = *bucket;
    *bucket = entry;
}

static void table_link_chain(struct table *table, struct table_entry *entry) {
    for (struct table_entry *next; entry; entry = next) {
        next = entry->next;
        table_link(table, entry);
    }
}

static void table_grow(struct table *table) {
    struct table grown = {.bucket_count = table->buckets ? 4 * table->bucket_count : 16};
    grown.buckets = calloc(grown.bucket_count, sizeof *grown.buckets);
    if (!grown.buckets)
        return;
    grown.count = table->count;
    table_link_chain(&grown, table->only_bucket);
    for (size_t i = 0; table->buckets && i < table->bucket_count; i++)
        table_link_chain(&grown, table->buckets[i]);
    free(table->buckets);
    *table = grown;
}

struct table_entry *table_find(struct table *table, const struct key *key) {
    struct table_entry *entry = *table_bucket(table, key);
    while (entry && !key_equals(&entry->key, key))
        entry = entry->next;
    return entry;
}

void table_insert(struct table *table, struct table_entry *entry) {
    if (++table->count > table->bucket_count + 4)
        table_grow(table);
    table_link(table, entry);
}

void table_remove(struct table *table, struct table_entry *entry) {
    struct table_entry **link = table_bucket(table, &entry->key);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    table->count--;
}

void table_free(struct table *table) {
    free(table->buckets);
    *table = (struct table){0};
}
