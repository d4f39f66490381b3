/* An intrusive hash table of things named by keys. Inserting never fails: a table that cannot grow
 * only gets slower. All zeros is an empty table. */
#pragma once

#include "daemon/base/key.h"

struct table_entry {
    struct key key;
    struct table_entry *next;
};

struct table {
    struct table_entry **buckets;
    struct table_entry *only_bucket; /* until there are others */
    size_t bucket_count, count;
};

struct table_entry *table_find(struct table *table, const struct key *key);
void table_insert(struct table *table, struct table_entry *entry);
void table_remove(struct table *table, struct table_entry *entry);

/* The entries are their owners' to free. */
void table_free(struct table *table);
