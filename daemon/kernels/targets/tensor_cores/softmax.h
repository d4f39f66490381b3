/* Attention's softmax, on sums that are in the registers of a matrix step. The scores of a block
 * come out of one step just where the next wants its weights. A row of them is spread over four
 * neighbouring work-items. */
#pragma once

#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

struct softmax {
    const struct attention *attention;
    struct sums scores, sums;
    /* The positive factor that the scores have but for masks of -inf, and the node that applies it;
     * or NULL. It is applied with the exponential's own, which saves a multiplication. */
    const struct node *gain, *scaling;
};

/* Declares `scores`, `weights`, `sums`, and what each row keeps from block to block. */
struct softmax softmax_declare(struct code *code, const struct attention *attention, int width);
/* Turns the products of the block at `first_key` into powers. It leaves `sums` and `weights` alone,
 * so a step that uses them may be running. */
void softmax_weigh(struct code *code, const struct softmax *softmax);
/* Scales the sums down to those powers, which become the weights. */
void softmax_hand_over(struct code *code, const struct softmax *softmax);
void softmax_finish(struct code *code, const struct softmax *softmax);
