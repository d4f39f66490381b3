#include "daemon/graph/tensor.h"
struct node *node_attend(struct node *weights, struct node *values, struct contraction sizes) {
    (void)weights, (void)values, (void)sizes;
    return NULL;
}
