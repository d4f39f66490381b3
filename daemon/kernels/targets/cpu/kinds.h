/* The kinds of kernel that a CPU has in place of the portable ones, where they suit the subject. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

extern const struct kind cpu_map_kind, cpu_short_rows_kind, cpu_product_kind, cpu_attention_kind,
    cpu_select_kind, cpu_fourier_kind;

bool cpu_short_rows_suit(const struct subject *subject);
bool cpu_select_suits(const struct subject *subject);
bool cpu_fourier_suits(const struct subject *subject);
bool cpu_product_suits(const struct subject *subject);
bool cpu_attention_suits(const struct subject *subject);

/* In local memory, and aligned for any vector. */
static inline void cpu_declare_array(struct code *code, const char *type, const char *name,
                                     const char *extents) {
    emit_first(code, "local %s %s%s __attribute__((aligned(128)));", type, name, extents);
}
